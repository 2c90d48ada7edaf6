"""OPERA against its rules, written plainly on whole passes of the stock model."""

import copy
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import probes, viz
from headwise.core.passes.engine import Engine
from headwise.interventions import OPERA, VCD
from headwise.interventions.opera import with_row
from tests import tiny, tiny_vision
from tests.core.test_generation import stock_answer


def mode(values):
    return min(Counter(values).items(), key=lambda pair: (-pair[1], pair[0]))[0]


def stock_pass(lens, prompt, images=()):
    """A function from answer ids to the next logits and the last layer's attention."""
    lens.model.set_attn_implementation("eager")
    inputs = dict(tiny_vision.stock(lens, prompt, images)) if images else {}
    inputs = {name: x for name, x in inputs.items() if name.startswith("pixel")}

    @torch.no_grad()
    def run(answer):
        ids = torch.tensor([[*prompt.token_ids, *answer]])
        out = lens.model(input_ids=ids, **inputs, output_attentions=True, use_cache=False)
        return out.logits[0, -1].double(), out.attentions[-1][0].double()

    return run


def plain_opera(run, prompt, settings, length, stops=(1,)):
    image, start = prompt.positions("image") if prompt.pictures else [], len(prompt)
    n_beams, k = settings.beams, settings.candidates
    beams, ended, histories = [(0.0, [])], [], [[] for _ in range(n_beams)]
    saved, chosen, used, rollbacks = {}, defaultdict(list), Counter(), []
    while True:
        step, table, modes = len(beams[0][1]), [], []
        for _, answer in beams:
            logits, columns = run(answer)[0], []
            row = torch.full_like(logits, -torch.inf)
            for token in logits.topk(k).indices.tolist():
                weights = run([*answer, token])[1].amax(0)
                weights = weights / weights.sum(-1, keepdim=True)
                window = weights[start:, start:]
                scores = [
                    1e-7 * (settings.scale * window[j:, j]).prod().item() for j in range(step + 1)
                ]
                penalty = max(scores) if step + 1 > settings.warm_up else -weights[-1, image].sum()
                row[token] = logits[token] - settings.alpha * penalty
                columns.append(int(np.argmax(scores)))
            table.append(row)
            modes.append(mode(columns))
        for slot, history in enumerate(histories):
            history.append(modes[slot % len(modes)])
        saved[step] = copy.deepcopy((beams, ended, histories))
        s = mode([history[-1] for history in histories])
        often = all(history.count(s) > (settings.threshold or np.inf) for history in histories)
        free = [p for p in (s + 1, s) if used[p] < k]
        if s >= settings.warm_up and often and free:
            step = free[0]
            used[step] += 1
            rollbacks.append(step)
            beams, ended, histories = copy.deepcopy(saved[step])
            table = [run(answer)[0] for _, answer in beams]
            for beam, token in chosen[step]:
                table[beam][token] = table[beam].min()
            for later in [p for p in chosen if p > step]:
                del chosen[later]
        options = [
            (beams[beam][0] + log_p, beam, token)
            for beam, row in enumerate(table)
            for token, log_p in enumerate(row.log_softmax(0).tolist())
            if log_p > -np.inf
        ]
        going = []
        for rank, (score, beam, token) in enumerate(sorted(options, reverse=True)):
            if token not in stops and step + 1 < length:
                going.append((score, beam, token))
            elif rank < n_beams:
                ended.append((score / (step + 1), [*beams[beam][1], token]))
        ended, going = sorted(ended, reverse=True)[:n_beams], going[:n_beams]
        if not going or (len(ended) == n_beams and going[0][0] / (step + 1) <= ended[-1][0]):
            return ended[0][1], rollbacks
        chosen[step] += [(beam, token) for _, beam, token in going]
        beams = [(score, [*beams[beam][1], token]) for score, beam, token in going]


def rollbacks_of(answer):
    return answer.trace["rollback_to"].dropna("event").astype(int).values.tolist()


def test_the_worked_column_scores():
    columns = torch.empty(1, 0, dtype=torch.float64)
    for row in ([0.2], [0.3, 0.1], [0.4, 0.02, 0.1]):
        columns = with_row(columns, torch.tensor([row]), 50)
    assert_allclose(columns.exp()[0], [3e-4, 5e-7, 5e-7], rtol=1e-6)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("beams", "candidates"), [(1, 3), (3, 2), (3, 1)])
def test_text_with_forced_rollbacks_equals_the_plain_rules(family, beams, candidates):
    lens = tiny.lens(family, torch.float64)
    prompt = lens.prompt("my cat")
    settings = OPERA(beams, candidates, alpha=1e-2, scale=300, threshold=3, warm_up=0)
    answer = lens.generate(prompt, max_new_tokens=9, decoding=settings, capture=probes.Capture())
    ids, rollbacks = plain_opera(stock_pass(lens, prompt), prompt, settings, 9)
    assert (answer.ids.tolist(), rollbacks_of(answer)) == (ids, rollbacks)
    assert len(rollbacks) >= candidates
    whole = probes.capture(lens, answer.as_target())["pattern"][..., :-1, :-1]
    assert_allclose(answer.captured["pattern"], whole, atol=1e-6)


@pytest.mark.parametrize("family", ["llava", "minigpt4"])
def test_the_image_bonus_and_then_the_penalty_equal_the_plain_rules(family):
    lens, image = tiny_vision.lens(family), tiny_vision.picture()
    prompt, found = lens.prompt("Who?", image=image), set()
    unsayable = (
        50 * torch.eye(448)[lens.model.config.image_token_id]
    )  # the stock model counts these
    lens.model.get_output_embeddings().register_forward_hook(lambda _, __, x: x - unsayable)
    for alpha, warm_up in [(0, 3), (40, 7), (40, 2)]:
        settings = OPERA(2, 3, alpha=alpha, scale=10_000, warm_up=warm_up)
        ids = lens.generate(prompt, max_new_tokens=7, decoding=settings).ids.tolist()
        assert ids == plain_opera(stock_pass(lens, prompt, [image]), prompt, settings, 7)[0]
        found.add(tuple(ids))
    assert len(found) == 3


def test_with_vcd_it_searches_the_contrasted_logits():
    lens = tiny.lens(dtype=torch.float64)
    prompt, other = lens.prompt("my cat"), lens.prompt("Who wrote that book?")
    clean, contrast = stock_pass(lens, prompt), stock_pass(lens, other)

    def run(answer):
        return 2 * clean(answer)[0] - contrast(answer)[0], clean(answer)[1]

    settings = OPERA(2, 2, alpha=1e-2, scale=300, threshold=3, warm_up=0)
    answer = lens.generate(
        prompt, max_new_tokens=8, decoding=VCD(1, 0, contrast=other, decoding=settings)
    )
    assert (answer.ids.tolist(), rollbacks_of(answer)) == plain_opera(run, prompt, settings, 8)
    assert answer.trace["clean_logit"].notnull().all()
    assert rollbacks_of(answer) and viz.trace(answer.trace).to_svg().count("role-title-text") == 3


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("alpha", [0, 1e-30])
def test_neutral_settings_equal_stock_search_in_a_batch(lens, beams, alpha):
    lens.model.generation_config.eos_token_id = list(range(1, 384, 19))
    prompts = [lens.prompt("my cat"), lens.prompt("Who wrote that book?")]
    found = lens.generate(
        prompts, max_new_tokens=6, decoding=OPERA(beams, None, alpha, threshold=None)
    )
    assert [a.ids.tolist() for a in found] == [
        stock_answer(lens, p, 6, num_beams=beams) for p in prompts
    ]


def dominated(lens, prompt, column, weight):
    """Hand-made attention: `weight(token)` on one column of the answer, and the rest on key 0."""
    ids = []

    def hook(pattern, hook):
        key = len(prompt) + column
        if pattern.shape[-1] > key:
            pattern[:, :, key:] = 0
            pattern[:, :, key:, key] = weight(ids[-1][:, None, key:])
            pattern[:, :, key:, 0] = 1 - pattern[:, :, key:, key]

    handle = lens.cfg.embed.register_forward_pre_hook(lambda _, args: ids.append(args[0]))
    return handle, lens.hooks([("blocks.2.attn.hook_pattern", hook)])


def test_one_beam_s_penalties_by_hand_change_the_token(lens):
    prompt, settings = lens.prompt("my cat"), OPERA(1, 2, alpha=1e6, threshold=None, warm_up=0)
    first, second = lens(prompt)[0, -1].topk(2).indices.tolist()
    handle, hooks = dominated(lens, prompt, 0, lambda ids: torch.where(ids == first, 0.9, 0.1))
    with handle, hooks:
        answer = lens.generate(prompt, max_new_tokens=1, decoding=settings)
    assert_allclose(answer.trace["penalty"][0, 0], [1e-7 * 50 * 0.9, 1e-7 * 50 * 0.1], rtol=1e-5)
    assert answer.ids.tolist() == [second]


def test_at_the_defaults_no_rollback_comes_before_the_26th_token(lens):
    prompt = lens.prompt("my cat")
    lens.model.generation_config.eos_token_id = lens.tokenizer.eos_token = None
    handle, hooks = dominated(lens, prompt, 10, lambda ids: torch.full(ids.shape, 0.99))
    with handle, hooks:
        answer = lens.generate(prompt, max_new_tokens=27, decoding=OPERA(beams=2))
    assert set(answer.trace["step"][answer.trace["rollback_to"].notnull()].values) == {25}
    assert rollbacks_of(answer) == [11] * 5 + [10] * 5
    assert answer.trace["penalty"].max() > 65504 and len(answer.ids) == 27


def test_each_step_is_one_pass_on_one_copy_of_the_prompt(lens, monkeypatch):
    prompt, passes, run = lens.prompt("my cat"), [], Engine.run

    def spy(engine, batch, *args, past=None, **options):
        passes.append((batch.size, past and past.layers[0][0].keys.shape[::2]))
        return run(engine, batch, *args, past=past, **options)

    monkeypatch.setattr(Engine, "run", spy)
    lens.generate(prompt, max_new_tokens=4, decoding=OPERA())
    shared = (1, len(prompt))
    assert passes == [(1, None), (5, shared), (25, shared), (25, shared), (25, shared)]


def test_too_many_candidates_are_refused(lens):
    with pytest.raises(hw.HeadwiseError, match="past the limit"):
        lens.generate("my cat", decoding=OPERA(beams=20, candidates=None))


def test_a_rollback_under_vcd_takes_the_other_plausible_token(lens):
    pair = torch.full((384,), -50.0).index_put((torch.tensor([7, 8]),), torch.tensor([1.0, 0.0]))
    lens.model.lm_head.register_forward_hook(lambda _, __, logits: pair.expand_as(logits))
    prompt, opera = lens.prompt("my cat"), OPERA(1, 1, alpha=0, threshold=2, warm_up=0)
    handle, hooks = dominated(lens, prompt, 0, lambda ids: torch.full(ids.shape, 0.99))
    with handle, hooks:
        answer = lens.generate(
            prompt, max_new_tokens=4, decoding=VCD(contrast="my sea", decoding=opera)
        )
    assert (rollbacks_of(answer), answer.ids.tolist()) == ([1, 0], [8, 7, 7, 7])
