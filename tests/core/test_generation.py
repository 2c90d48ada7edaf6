import pytest
import torch
from torch.testing import assert_close

import headwise as hw
from headwise.core.batch import Batch
from headwise.core.generation.continuation import Continuation
from tests import tiny

QUESTIONS = ["The cat sat", "On a cold morning in March the cat sat"]


def stock_answer(lens, prompt, count, **options):
    ids = prompt.without_target().ids[None]
    options = {"do_sample": False, "attention_mask": torch.ones_like(ids)} | options
    return lens.model.generate(ids, max_new_tokens=count, **options)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_greedy_answers_equal_stock_alone_and_in_a_batch(family):
    lens = tiny.lens(family)
    prompts = [lens.prompt(question, target="red") for question in QUESTIONS]
    expected = [stock_answer(lens, prompt, 10) for prompt in prompts]
    assert [a.ids.tolist() for a in lens.generate(prompts, max_new_tokens=10)] == expected
    assert lens.generate(prompts[0], max_new_tokens=10).ids.tolist() == expected[0]


def test_a_raw_hook_sees_the_whole_sequence_at_every_step(lens, prompt):
    lengths = []
    with lens.hooks([("hook_embed", lambda x, hook: lengths.append(x.shape[1]))]):
        answer = lens.generate(prompt, max_new_tokens=3)
    assert lengths == [prompt.answer_start + step for step in range(3)]
    assert answer.ids.tolist() == stock_answer(lens, prompt, 3)


def test_each_row_ends_at_its_own_stop_token(lens):
    first, second = (answer.ids.tolist() for answer in lens.generate(QUESTIONS, max_new_tokens=6))
    stop = next(id_ for id_ in first[1:] if id_ not in second)
    lens.model.generation_config.eos_token_id = [stop]
    cut, whole = lens.generate(QUESTIONS, max_new_tokens=6)
    assert (cut.ids.tolist(), cut.stopped) == (first[: first.index(stop) + 1], True)
    assert cut.text == lens.tokenizer.decode(first[: first.index(stop)])
    assert (whole.ids.tolist(), whole.stopped) == (second, False)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_forked_and_rewound_sequences_equal_fresh_passes(family):
    lens = tiny.lens(family)
    prompt = lens.prompt("my cat")
    sequence = Continuation(lens, Batch.of(prompt), len(prompt), ())
    moves = [
        lambda s: s.extend(torch.tensor([5, 6, 7]), [0, 0, 0]),
        lambda s: s.extend(torch.tensor([8, 9, 10])).extend(torch.tensor([11, 12, 13])),
        lambda s: s.fork([2, 0]),
        lambda s: s.rewind(2),
        lambda s: s.fork([1]).extend(torch.tensor([14])),
        lambda s: s.rewind(0),
    ]
    for move in [lambda s: s, *moves]:
        sequence = move(sequence)
        expected = lens.model(sequence.batch.ids).logits[:, -1]
        assert_close(sequence.logits, expected, atol=2e-5, rtol=1e-4)


def test_an_answer_that_would_not_fit_or_is_nan_is_refused(lens):
    with pytest.raises(hw.HeadwiseError, match="context holds 128"):
        lens.generate("my cat", max_new_tokens=128)
    lens.model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(hw.HeadwiseError, match="NaN"):
        lens.generate("my cat")


@pytest.mark.weights
@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_real_models_equal_stock_in_a_padded_batch(name, request):
    lens = request.getfixturevalue(name)
    prompts = [lens.prompt(question) for question in QUESTIONS]
    logits, cache = lens.run_with_cache(prompts, names_filter="blocks.5.attn.hook_pattern")
    answers = lens.generate(prompts, max_new_tokens=8)
    for row, prompt in enumerate(prompts):
        stock = lens.model(prompt.ids[None]).logits
        assert torch.equal(lens(prompt), stock)
        assert_close(logits[row, -len(prompt) :], stock[0], atol=1e-3, rtol=0)
        assert answers[row].ids.tolist() == stock_answer(lens, prompt, 8)
    assert not cache["pattern", 5][0, :, :, : -len(prompts[0])].any()
