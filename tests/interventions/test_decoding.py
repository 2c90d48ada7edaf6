import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import interventions, probes
from headwise.interventions import Beams, Sample
from tests import tiny
from tests.core.test_generation import QUESTIONS, stock_answer


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
@pytest.mark.parametrize(("beams", "penalty"), [(1, 1.0), (2, 1.0), (4, 0.0), (3, 2.0)])
@pytest.mark.parametrize("stops", [[1], list(range(1, 384, 9))])
def test_beams_equal_stock_beam_search(family, beams, penalty, stops):
    lens = tiny.lens(family)
    lens.model.generation_config.eos_token_id = stops
    prompts = [lens.prompt(question) for question in QUESTIONS]
    found = lens.generate(prompts, max_new_tokens=8, decoding=Beams(beams, penalty))
    options = {"num_beams": beams, "length_penalty": penalty} if beams > 1 else {}
    assert [a.ids.tolist() for a in found] == [stock_answer(lens, p, 8, **options) for p in prompts]


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 20}, {"top_p": 0.5}])
def test_sampling_equals_stock_sampling_and_leaves_the_global_seed_alone(lens, options):
    prompts, state = [lens.prompt(question) for question in QUESTIONS], torch.get_rng_state()
    found = lens.generate(prompts, max_new_tokens=8, decoding=Sample(seed=5, **options))
    assert torch.equal(torch.get_rng_state(), state)
    for row, prompt in enumerate(prompts):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(prompt.seed(5, 0))
            expected = stock_answer(lens, prompt, 8, do_sample=True, **{"top_k": 0} | options)
        assert found[row].ids.tolist() == expected


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("decoding", [None, Sample(), Beams(3)])
@pytest.mark.parametrize("rows", ["all", "output"])
def test_stitched_rows_equal_one_whole_pass(family, decoding, rows):
    lens = tiny.lens(family)
    lens.model.generation_config.eos_token_id = list(range(1, 384, 9))
    sites, heads = ["pattern", "scores", "z", "resid_post"], [(0, 1), (2, 3)]
    capture = probes.Capture(sites, heads, rows)
    for answer in lens.generate(QUESTIONS, max_new_tokens=7, decoding=decoding, capture=capture):
        whole, found = answer.as_target(), answer.captured
        assert found["row"].values.tolist() == [
            r for r in whole.positions(rows) if r < len(whole) - 1
        ]
        expected = probes.capture(lens, whole, sites, heads=heads).sel(
            row=found["row"], key=found["key"]
        )
        for site in sites:
            assert_allclose(found[site], expected[site], atol=1e-4)
        assert tuple(found["predicted"].values[-len(answer.ids) :]) == answer.tokens


def test_gpt2_s_stitched_attention_is_8_by_8(gpt2):
    answer = gpt2.generate("The cat sat on", max_new_tokens=5, capture=probes.Capture(heads="4.11"))
    ids = answer.as_target().ids[None, :-1]
    expected = gpt2.run_with_cache(ids)[1]["pattern", 4][0, 11]
    assert expected.shape == (8, 8)
    assert_allclose(answer.captured["pattern"][0, 0], expected, atol=1e-5)
    assert "".join(answer.captured["predicted"].values) == " cat sat on" + answer.text


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"decoding": Sample(temperature=0)}, "temperature"),
        (lambda: {"decoding": Sample(top_p=np.nan)}, "top_p"),
        (lambda: {"decoding": Beams(0)}, "beams"),
        (lambda: {"decoding": "sample"}, "not a decoder"),
        (lambda: {"capture": "pattern"}, "Cannot capture"),
        (lambda: {"capture": probes.Capture(max_bytes=100)}, "would store about"),
    ],
)
def test_bad_settings_name_their_cause(lens, make, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        lens.generate("my cat", **make())


def test_neighbouring_seeds_share_no_samples(lens):
    batches = [
        lens.generate(["my cat"] * 4, max_new_tokens=4, decoding=Sample(seed=s)) for s in (0, 1)
    ]
    assert len({tuple(answer.ids.tolist()) for batch in batches for answer in batch}) == 8


def test_one_seed_draws_afresh_for_each_question_and_alike_in_a_batch(lens):
    coin = interventions.Apply(
        site="logits", fn=lambda x, _: 0 * x - 99 * (torch.arange(384) // 2 != 5)
    )
    questions, options = (
        [f"Is it {i}?" for i in range(30)],
        {"max_new_tokens": 1, "decoding": Sample()},
    )
    with lens.editing(coin):
        looped = [lens.generate(question, **options).ids.item() for question in questions]
        assert [answer.ids.item() for answer in lens.generate(questions, **options)] == looped
    assert 7 <= looped.count(10) <= 23
