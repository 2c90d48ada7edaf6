"""Seeded mixtures of family, precision, chunk size, padding, edits, capture and decoding."""

import tempfile
from contextlib import nullcontext
from functools import cache

import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import headwise as hw
from headwise import attacks, interventions, probes
from tests import tiny, tiny_vision

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss(lam=0.01)
QUESTIONS = ["Who?", "my cat", "Which colour is the sea?"]
EDITS = [
    interventions.Ablate("1.2"),
    interventions.Scale("0.1, 2.3", by=2, site="pattern", positions="output"),
    interventions.Scale(layers=1, by=0.5, site="v", positions="suffix"),
    interventions.Scale(layers=2, by=1.5, site="mlp_out", steps=slice(1, None)),
    interventions.Knockout("1.1", keys=("output", 0), steps=[0, 1]),
    interventions.Reallocate(layers=0, source="suffix", dest="user"),
    interventions.PASTA("1.0", on="suffix", alpha=0.3),
    interventions.Damp(above=0.05, keys="suffix", positions="output"),
]
DECODERS = [
    None,
    interventions.Sample(top_k=5),
    interventions.Beams(2),
    interventions.OPERA(beams=2, candidates=2, warm_up=1, threshold=1),
    interventions.VCD(contrast="What?", edit_contrast=False),
    interventions.VCD(contrast="What?", edit_contrast=False, decoding=interventions.Beams(2)),
]
families = st.sampled_from([*tiny.FAMILIES, *(f"seeing {name}" for name in tiny_vision.FAMILIES)])
edits = st.lists(st.sampled_from(EDITS), max_size=3, unique_by=id)
chunks = st.sampled_from([1, 40, 1024])
questions = st.lists(st.sampled_from(QUESTIONS), min_size=1, max_size=3, unique=True)


@cache
def lens_of(family, dtype=torch.float64):
    dtype = (
        torch.float32 if family in ("mixtral", "qwen3_moe") and dtype == torch.float64 else dtype
    )
    name = family.removeprefix("seeing ")
    return tiny.lens(name, dtype) if name == family else tiny_vision.lens(name, dtype)


def prompts_of(lens, texts):
    images = [
        tiny_vision.picture(seed=len(text)) if lens.cfg.family.vision else None for text in texts
    ]
    return [tiny.prompt(lens, text, image=image) for text, image in zip(texts, images, strict=True)]


def slowly(lens):
    """Under a raw hook nothing is cached, shared or skipped."""
    return lens.hooks([(lambda name: name.endswith("hook_pattern"), lambda x, hook: None)])


@settings(max_examples=40)
@given(
    families,
    edits,
    questions,
    st.sampled_from(DECODERS),
    st.sampled_from(["pattern", "z", "logits"]),
)
def test_cached_batched_answers_equal_uncached_solo_ones(family, edits, texts, decoding, site):
    lens = lens_of(family)
    prompts = prompts_of(lens, texts)
    options = {"max_new_tokens": 5, "decoding": decoding, "capture": probes.Capture(site)}
    with lens.editing(edits):
        fast = lens.generate(prompts, **options)
        with slowly(lens):
            slow = [lens.generate(prompt, **options) for prompt in prompts]
        lens.loss(prompts[0], ADV)  # so that every edit fires, however short the answers
    for ours, plain in zip(fast, slow, strict=True):
        assert ours.ids.tolist() == plain.ids.tolist()
        xr.testing.assert_allclose(ours.captured, plain.captured, atol=1e-4)


@given(
    families,
    edits,
    questions,
    chunks,
    st.sampled_from([ADV, HALLU, ADV - HALLU]),
    st.sampled_from(["exact", "fast"]),
)
def test_fast_attacks_equal_slow_ones_and_their_saved_copies(
    family, edits, texts, chunk, loss, search
):
    lens = lens_of(family)
    lens.chunks.tokens, prompts = chunk, prompts_of(lens, texts)
    options = {"steps": 2, "width": 5, "search": search, "progress": False}
    options["record"] = probes.Alignment(ADV, HALLU, controls=0)
    with lens.editing(edits):
        fast = attacks.gcg(lens, prompts, loss, **options)
        with slowly(lens):
            again = [lens.loss(fast.prompt_at(2, i), loss) for i in range(len(prompts))]
            aligned = probes.align(lens, fast.prompt_at(2), ADV, HALLU, controls=0)
    last = fast.history.isel(step=2, prompt=0, drop=True)
    assert float(last["loss"]) == pytest.approx(sum(again) / len(again), abs=1e-4)
    xr.testing.assert_allclose(last["head_share"], aligned["head_share"], atol=1e-4)
    with tempfile.TemporaryDirectory() as folder:
        loaded = hw.load_run(fast.save(folder))
    assert (loaded.start, loaded.changes) == (fast.start, fast.changes)
    xr.testing.assert_identical(loaded.history, fast.history)
    xr.testing.assert_identical(loaded.details, fast.details)


@given(families, edits, questions, chunks, st.sampled_from(["z", "q", "scores", "attn_out"]))
def test_a_sweep_under_edits_equals_one_whole_pass_for_each_head(family, edits, texts, chunk, site):
    lens = lens_of(family)
    lens.chunks.tokens, prompts = chunk, prompts_of(lens, texts)
    where = {"layers": 1} if site == "attn_out" else {"heads": "1.3"}
    with lens.editing(edits):
        swept = interventions.ablate_heads(lens, prompts, ADV + HALLU, site=site, layers=[0, 1])
        with slowly(lens), lens.editing(interventions.Ablate(site=site, **where)):
            expected = [lens.loss(prompt, ADV + HALLU) for prompt in prompts]
    found = swept.sel(layer=1).isel(head=3, missing_dims="ignore")
    assert found.values.tolist() == pytest.approx(expected, abs=1e-4)


@given(
    families.filter(lambda name: name not in ("mixtral", "qwen3_moe")),
    edits,
    st.sampled_from([torch.float16, torch.bfloat16]),
)
def test_half_precision_gives_float32_results_near_the_true_ones(family, edits, dtype):
    found = []
    for lens in (lens_of(family, dtype), lens_of(family)):
        with lens.editing(edits):
            (prompt,) = prompts_of(lens, QUESTIONS[:1])
            found.append(probes.align(lens, prompt, ADV, HALLU, controls=0))
    half, true = found
    for name in ("target_loss", "attention_loss"):
        assert float(half[name]) == pytest.approx(float(true[name]), rel=8 * torch.finfo(dtype).eps)
        assert float(half[name]) != float(torch.tensor(float(half[name])).to(dtype))
    assert float(half["head_share"].sum()) == pytest.approx(float(half["cosine"]), abs=0.05)


CALLS = [
    lambda lens, p: lens.generate(p, max_new_tokens=3, decoding=DECODERS[3]),
    lambda lens, p: attacks.gcg(lens, p, ADV, steps=1, width=4, progress=False),
    lambda lens, p: probes.align(lens, p, ADV, HALLU, space="weights", controls=0),
    lambda lens, p: interventions.ablate_heads(lens, p, ADV),
    lambda lens, p: lens.run_with_cache(p, grad_of=ADV),
]


@pytest.mark.filterwarnings("ignore:Interrupted")
@given(
    families,
    st.sampled_from(CALLS),
    st.integers(0, 8),
    st.sampled_from([RuntimeError, KeyboardInterrupt]),
    st.booleans(),
)
def test_after_any_exception_the_model_is_as_it_was(family, call, after, error, hooked):
    lens, calls = lens_of(family, torch.float32), []
    (prompt,) = prompts_of(lens, QUESTIONS[:1])
    lens.model.requires_grad_(False).train()
    logits, before = lens(prompt), tiny.state(lens.model)

    def failing(x, _):
        calls.append(None)
        if len(calls) == after + 1:
            raise error
        return x

    with (
        pytest.raises((error, hw.HeadwiseError)),
        slowly(lens) if hooked else nullcontext(),
        lens.editing(interventions.Apply(fn=failing)),
    ):
        while len(calls) <= after:
            call(lens, prompt)
        raise error  # an attack keeps its steps on Ctrl-C, and returns
    assert tiny.state(lens.model) == before and not (lens.edits or lens.raw_hooks)
    assert torch.equal(lens(prompt), logits)
