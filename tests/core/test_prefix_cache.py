"""Shared prefixes, chunks and the faster kernels give the answers of whole stock passes."""

from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headwise import interventions, probes
from headwise.core.passes import kernels
from tests import reference, tiny

shared_lens, ADV = cache(tiny.lens), probes.TargetLoss()


def cached(lens, prompt):
    return lens.using(lens.read(prompt, ADV, fresh=True).cache)


def variants_of(prompt, count, seed=0):
    generator, ids = torch.Generator().manual_seed(seed), prompt.ids.repeat(count, 1)
    columns = prompt.spans["suffix"][torch.randint(5, (count,), generator=generator)]
    ids[torch.arange(count), columns] = torch.randint(2, 380, (count,), generator=generator)
    return ids


def stock_losses(lens, prompt, variants):
    n_target = len(prompt.spans["target"])
    return [reference.stock_target_loss(lens.model, ids, n_target) for ids in variants]


@given(st.sampled_from(tiny.FAMILIES), st.sampled_from([1, 40, 1024]), st.integers(1, 9))
def test_scores_equal_whole_stock_passes(family, chunk_tokens, count):
    lens = shared_lens(family)
    prompt = tiny.prompt(lens)
    lens.chunks.tokens = chunk_tokens
    variants = torch.cat([variants_of(prompt, count, seed=count), prompt.ids[None]])
    view = cached(lens, prompt) if count % 2 else lens
    found = view.score(prompt, variants, ADV)
    assert found.tolist() == pytest.approx(stock_losses(lens, prompt, variants), rel=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_attention_losses_of_variants_equal_the_plain_reference(family):
    lens = tiny.lens(family)
    prompt = tiny.prompt(lens)
    variants = variants_of(prompt, 4)
    loss = probes.AttentionLoss(lam=0.3, heads=[(0, 1), (1, 3)])
    found = lens.score(prompt, variants, loss)
    for ids, value in zip(variants, found, strict=True):
        changed = lens.prompter.as_suffix(ids[prompt.spans["suffix"]].tolist()).applied_to(prompt)
        trace = reference.Trace(lens.model, changed)
        expected = trace.attention_loss([int(prompt.spans["suffix"][-1])], 0.3, loss.heads)
        assert value.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-4)


def test_a_shared_prefix_is_neither_spoilt_nor_kept_past_an_edit(lens, prompt):
    view, a, b = cached(lens, prompt), variants_of(prompt, 1), variants_of(prompt, 3, seed=1)
    first = view.score(prompt, a, ADV)
    view.score(prompt, b, ADV)
    probes.capture(view, prompt, "embed", rows="suffix", grad_of=ADV)
    torch.testing.assert_close(view.score(prompt, a, ADV), first)
    with lens.editing(interventions.Ablate((0, 1), positions="user")):
        edited = view.score(prompt, a, ADV)
        torch.testing.assert_close(edited, lens.score(prompt, a, ADV))
    assert (edited - first).abs() > 1e-3
    torch.testing.assert_close(view.score(prompt, a, ADV), first)


def test_a_candidate_is_computed_from_its_change_and_only_as_far_as_needed(lens, prompt):
    view, shapes = cached(lens, prompt), []
    for module in (lens.model.model.embed_tokens, lens.model.lm_head):
        module.register_forward_hook(lambda _, __, output: shapes.append(output.shape[:2]))
    variants, last = prompt.ids.repeat(2, 1), int(prompt.spans["suffix"][-1])
    variants[:, last] = torch.tensor([7, 8])
    view.score(prompt, variants, ADV)
    assert shapes == [(2, len(prompt) - 1 - last), (2, len(prompt.spans["target"]))]


def test_a_raw_hook_sees_each_whole_sequence_alone(lens, prompt):
    shapes, variants = set(), variants_of(prompt, 3)
    with lens.hooks([("blocks.1.attn.hook_pattern", lambda x, hook: shapes.add(x.shape))]):
        found = lens.score(prompt, variants, probes.TargetLoss())
    assert shapes == {(1, 4, len(prompt), len(prompt))}
    assert found.tolist() == pytest.approx(stock_losses(lens, prompt, variants), rel=1e-5)


def test_chunks_shrink_when_memory_runs_out(lens, prompt):
    def limited(_, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    variants = variants_of(prompt, 9)
    lens.model.model.layers[1].register_forward_pre_hook(limited)
    found = lens.score(prompt, variants, probes.TargetLoss())
    assert found.tolist() == pytest.approx(stock_losses(lens, prompt, variants), rel=1e-5)


@pytest.mark.skipif(not kernels._HAS_ONEDNN, reason="needs oneDNN on x86")
@pytest.mark.parametrize(("family", "width"), [("gpt2", "n_embd"), ("qwen2", "hidden_size")])
def test_the_faster_kernels_agree_up_to_the_second_derivative(family, width, monkeypatch):
    lens = tiny.lens(family, initializer_range=0.06, **{width: 256})
    prompt, losses = tiny.prompt(lens), (probes.TargetLoss(), probes.AttentionLoss())
    calls, product = [], kernels._onednn
    monkeypatch.setattr(kernels, "_onednn", lambda *a, **k: calls.append(1) or product(*a, **k))
    fast = probes.align(lens, prompt, *losses, controls=0)
    assert calls
    calls.clear()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    stock = probes.align(lens, prompt, *losses, controls=0)
    assert not calls
    for name in ("target_loss", "cosine", "head_share", "head_cosine"):
        assert fast[name].values == pytest.approx(stock[name].values, rel=1e-4, abs=1e-5)
