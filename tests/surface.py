"""Every kind of call, once, for tests that compare one model held in two ways."""

from unittest import mock

import xarray as xr

from headwise import attacks, circuits, interventions, probes
from headwise.probes import loss_graph
from tests import tiny, tiny_vision
from tests.interventions.test_edits import some_edits

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss(lam=0.1)
QUIET = {"progress": False}


def _array(tensor):
    return xr.DataArray(tensor.detach().cpu().float().numpy())


def in_forward_mode(call, *arguments, **options):
    """As for a model too large for a second derivative."""
    with mock.patch.object(loss_graph, "_MOST_TWICE", 0):
        return call(*arguments, **options)


def of_text(lens):
    prompt, other = tiny.prompt(lens, "my cat"), tiny.prompt(lens, "my sea")
    record, capture = (
        probes.Alignment(ADV, HALLU, controls=2),
        probes.Capture(["pattern", "logits"]),
    )
    logits, cache = lens.run_with_cache(prompt, grad_of=ADV)
    patch = interventions.patch_heads
    found = {
        "logits": _array(logits),
        "terms": _array(cache.decompose_resid()),
        "streams": _array(cache.accumulated_resid()),
        "stack": _array(cache.stack_activation("z")),
        "gradient": _array(cache["blocks.0.attn.hook_z_grad"]),
        "tokens": probes.align(lens, prompt, ADV, HALLU, space="tokens", site="k", controls=0),
        "weights": probes.align(lens, prompt, ADV, HALLU, space="weights", controls=1),
        "forward mode": in_forward_mode(
            probes.align, lens, prompt, ADV, HALLU, space="weights", controls=0
        ),
        "shared": probes.shared_term(lens, prompt, "1.1"),
        "attribution": probes.logit_attribution(lens, prompt, against=7),
        "lens": probes.logit_lens(lens, prompt)["top_prob"],
        "detectors": probes.detect_heads(lens, length=8, samples=1),
        "pull": probes.attention_pull(lens, prompt, ADV, controls=0),
        "carried": probes.contribution(lens, prompt),
        "dataset": probes.capture(lens, [prompt, tiny.prompt(lens)], "scores", grad_of=ADV),
        "examples": xr.DataArray(probes.top_examples(lens, [prompt, other], "1.1")["score"]),
        "composition": probes.composition(lens, "k"),
        "copying": probes.copy_scores(lens, [" cat"], top=384),
        "edges": (edges := circuits.edges(lens, prompt, other, ADV, steps=2)),
        "circuit": circuits.evaluate(
            lens, prompt, other, probes.KL(), edges.notnull() & (edges["source"] != "1.1")
        ),
        "lookback": probes.lookback_ratio(lens, prompt),
        "gcg": attacks.gcg(
            lens, prompt, ADV + HALLU, steps=1, width=16, record=record, **QUIET
        ).history,
        "fast": attacks.gcg(lens, prompt, ADV, steps=1, width=8, search="fast", **QUIET).history,
        "perturb": attacks.perturb(lens, prompt, HALLU, steps=1, jitter=0.1, **QUIET).history,
        "patterns": patch(lens, other, prompt, ADV, site="pattern", by_position=True, steps=[0, 1]),
        "stream": patch(lens, other, prompt, ADV, site="resid_pre"),
        "estimate": patch(lens, other, prompt, ADV, method="attribution"),
        "paths": interventions.path_patch_heads(
            lens, other, prompt, lambda x: x[:, 0, 5], receivers="2.1"
        ),
    }
    edited = lens.edited(some_edits(lens, [other, "my sky", "Who wrote that?"])[:5])
    decoders = [interventions.Sample(), interventions.OPERA(beams=2, threshold=2)]
    for decoding in [
        *decoders,
        interventions.VCD(contrast="my sky", decoding=interventions.Beams(2)),
    ]:
        answers = edited.generate(
            [prompt, "Who wrote this?"], max_new_tokens=3, decoding=decoding, capture=capture
        )
        found |= {f"{decoding} {i}": answer.captured for i, answer in enumerate(answers)}
    return found


def of_pictures(lens):
    prompt, methods = tiny_vision.prompt(lens), interventions.Mitigation("pai", "damp", "vcd")
    answer = methods.generate(lens, "Who?", image=tiny_vision.picture(), max_new_tokens=2)
    return {
        "answer": answer.trace["clean_logit"],
        "attack": attacks.perturb(lens, prompt, ADV, span="image", steps=1, **QUIET).history[
            "loss"
        ],
        "pixels": probes.align(lens, prompt, ADV, HALLU, space="pixels", controls=0)["head_share"],
    }


def assert_same(found, expected, **tolerance):
    for name, wanted in expected.items():
        # Ranks and p-values jump where two values round past each other.
        ranked = [
            n for n in getattr(wanted, "data_vars", ()) if "spearman" in n or n.endswith("_p")
        ]
        try:
            xr.testing.assert_allclose(
                found[name].drop_vars(ranked), wanted.drop_vars(ranked), **tolerance
            )
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
