"""A dataset gives what its prompts give one at a time."""

import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, interventions, probes
from tests import tiny, tiny_vision

ADV, DIFF = probes.TargetLoss(), probes.LogitDiff()
QUESTIONS = ["Which sea?", "What is the capital of France?", "Be brief", "Who wrote that book?"]
TARGETS = ["The sea", "Paris is", "my cat and my cats", "blue"]
READ_OUTS = {
    "pattern": lambda lens, x: probes.capture(lens, x, ["pattern", "k"], heads="0.1, 2.3"),
    "last": lambda lens, x: probes.capture(lens, x, ["z", "resid_post", "logits"], rows=-1),
    "grad": lambda lens, x: probes.capture(
        lens, x, ["scores", "embed"], rows=["user", "output"], grad_of=ADV
    ),
    "mass": probes.attention_mass,
    "entropy": probes.attention_entropy,
    "lookback": probes.lookback_ratio,
    "concentration": probes.concentration,
    "lens": probes.logit_lens,
    "attribution": probes.logit_attribution,
    "contribution": lambda lens, x: probes.contribution(lens, x, by_key=True),
    "pull": lambda lens, x: probes.attention_pull(lens, x, ADV, controls=2),
    "align": lambda lens, x: probes.align(lens, x, ADV, probes.AttentionLoss(), controls=0),
    "shared": lambda lens, x: probes.shared_term(lens, x, "1.1", norm=True),
}


def dataset(lens):
    return [
        tiny.prompt(
            lens, question, target=target, against="red", system="Be" if index % 2 else None
        )
        for index, (question, target) in enumerate(zip(QUESTIONS, TARGETS, strict=True))
    ]


def assert_as_alone(read, lens, prompts):
    whole = read(lens, prompts)
    for index, prompt in enumerate(prompts):
        alone, own = (
            x if isinstance(x, xr.Dataset) else x.to_dataset() for x in (read(lens, prompt), whole)
        )
        own = own.isel(prompt=index)
        own = own.sel(span=alone["span"]) if "span" in alone.dims else own
        if "row" in alone.dims:
            assert (
                own["position"][own["position"] >= 0].values.tolist()
                == alone["row"].values.tolist()
            )
        for name, values in alone.items():
            found = own[name].values[*map(slice, values.shape)]
            if values.dtype == object:
                assert np.array_equal(found, values)
            else:
                assert_allclose(found, values, atol=3e-4, rtol=2e-3)
            if values.dtype.kind == "f":
                assert own[name].count() == values.count()


@pytest.mark.parametrize("name", READ_OUTS)
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_every_read_out_takes_a_list(family, name):
    lens = tiny.lens(family, **({"sliding_window": 30} if family == "gemma2" else {}))
    assert_as_alone(READ_OUTS[name], lens, dataset(lens))


def test_with_edits_hooks_pictures_and_small_batches(lens):
    edits = (
        interventions.Knockout("0.1", keys="user", steps=0),
        interventions.Scale("1.2", by=3, positions=-2),
    )
    for view in (lens.edited(*edits), lens.in_chunks(70)):
        assert_as_alone(READ_OUTS["grad"], view, dataset(lens))
    with lens.hooks([("blocks.0.hook_resid_post", lambda x, hook: x - x.mean(1, keepdim=True))]):
        assert_as_alone(READ_OUTS["last"], lens, dataset(lens))
    for family in ("qwen2_vl", "gemma3"):
        lens = tiny_vision.lens(family)
        pictures = [tiny_vision.picture(), tiny_vision.picture(40, 90, 1), None]
        assert_as_alone(READ_OUTS["last"], lens, [tiny.prompt(lens, image=x) for x in pictures])


def test_it_batches_and_stops_at_the_last_layer_needed(lens):
    calls = [[] for _ in lens.cfg.blocks]
    for block, own in zip(lens.cfg.blocks, calls, strict=True):
        block.whole.register_forward_pre_hook(lambda _, x, own=own: own.append(x[0].shape[:2]))
    probes.capture(lens.in_chunks(100), torch.randint(2, 300, (50, 10)), "z", heads="1.0")
    assert calls == [[(10, 10)] * 5] * 2 + [[]]


def test_ids_in_any_form(lens):
    texts = ["I like my cat", "The sea", "Who wrote that book?"]
    expected = probes.capture(lens, [lens.prompt(x, chat=False) for x in texts], "z", rows=-1)
    ids = lens.tokenizer(texts)["input_ids"]
    padded = [
        lens.tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        for side in ("left", "right")
    ]
    for given in (ids, map(torch.tensor, ids), pd.Series(ids), *padded):
        xr.testing.assert_allclose(probes.capture(lens, given, "z", rows=-1), expected)
    alone = probes.capture(lens, np.array(ids[1]), "z", rows=-1)
    assert_allclose(alone["z"], expected["z"][1], atol=1e-5)
    for each in padded:
        with pytest.raises(hw.HeadwiseError, match="seem to be padded"):
            probes.capture(lens, each["input_ids"], "z")
    with pytest.raises(hw.HeadwiseError, match="one column of a table"):
        probes.capture(lens, pd.DataFrame({"text": texts}), "z")


def test_a_bad_prompt_is_named_before_any_pass(lens, monkeypatch):
    prompts = [*dataset(lens), lens.prompt("Who?")]
    monkeypatch.setattr(lens.model, "forward", None)
    with pytest.raises(hw.HeadwiseError, match="Prompt 4: There is no span 'suffix'"):
        probes.attention_entropy(lens, prompts, rows="suffix")
    with pytest.raises(hw.HeadwiseError, match="would store"):
        probes.capture(lens, prompts, "pattern", max_bytes=100_000)


def test_a_list_of_names_is_a_position(lens, prompt):
    both = [*prompt.positions("subject"), *prompt.positions("suffix")]
    assert prompt.positions(["subject", "suffix"]) == both
    assert prompt.positions([("suffix", -1), "subject", 0]) == [both[-1], both[0], 0]
    edits = [interventions.Ablate("1.1", positions=at) for at in (["subject", "suffix"], both)]
    assert lens.edited(edits[0]).loss(prompt, ADV) == lens.edited(edits[1]).loss(prompt, ADV)


def test_a_prompt_carries_its_own_answers(lens, tmp_path):
    prompts, (wrong, *_) = dataset(lens), lens.tokenizer.encode("red")
    rows = [lens.model(p.ids[None]).logits[0, p.answer_start - 1].detach() for p in prompts]
    expected = [x[p.ids[p.answer_start]] - x[wrong] for x, p in zip(rows, prompts, strict=True)]
    assert_allclose(interventions.evaluate(lens, prompts, DIFF), expected, atol=1e-4)
    assert_allclose(probes.logit_attribution(lens, prompts)["logit"], expected, atol=1e-4)
    assert_allclose(probes.logit_lens(lens, prompts)["logit_diff"][:, -1, 0], expected, atol=1e-4)
    run = attacks.gcg(lens, prompts[0], -DIFF, steps=1, width=2, progress=False)
    assert hw.load_run(run.save(tmp_path)).best_prompt.against == wrong
    with pytest.raises(hw.HeadwiseError, match="begin with the same token"):
        lens.prompt("Who?", target="The sea", against="The sky")


def test_kl_is_from_the_unedited_clean_run(lens):
    clean, corrupt = ([lens.prompt(f"{a} {x}") for x in QUESTIONS] for a in "ab")

    def kl(view, prompts):
        p, q = (
            torch.stack([v(x)[0, -1].detach() for x in xs]).log_softmax(-1)
            for v, xs in ((lens, clean), (view, prompts))
        )
        return (p.exp() * (p - q)).sum(-1)

    quiet = lens.edited(interventions.Ablate("1.2"))
    assert_allclose(interventions.evaluate(quiet, clean, probes.KL()), kl(quiet, clean), atol=1e-4)
    swept = interventions.ablate_heads(lens, clean, probes.KL())
    assert_allclose(swept[:, 1, 2], kl(quiet, clean), atol=1e-4)
    patched = interventions.patch_heads(lens, clean, corrupt, probes.KL())
    assert_allclose(patched["baseline"], kl(lens, corrupt), atol=1e-4)
    with pytest.raises(hw.HeadwiseError, match="needs a clean run"):
        lens.loss(clean[0], probes.KL())


def test_each_prompt_is_patched_from_its_own_source(lens):
    clean, corrupt = ([tiny.prompt(lens, f"{a} {x}") for x in QUESTIONS] for a in "ab")
    alone = [
        lens.edited(interventions.Patch("1.2", a)).loss(b, ADV)
        for a, b in zip(clean, corrupt, strict=True)
    ]
    view = lens.edited(interventions.Patch("1.2", clean, onto=corrupt))
    assert_allclose(interventions.evaluate(view, corrupt[::-1], ADV), alone[::-1], atol=1e-4)
    swept = interventions.sweep(lens, corrupt, ADV, interventions.Patch("1.2", clean))
    assert_allclose(swept.squeeze(), alone, atol=1e-4)
    with pytest.raises(hw.HeadwiseError, match="not among the prompts"):
        view.loss(clean[0], ADV)
    with pytest.raises(hw.HeadwiseError, match="onto=prompts"):
        lens.edited(interventions.Patch("1.2", clean))


def test_top_examples_are_where_the_head_writes_most():
    lens = tiny.lens(template=None)
    texts, matrix = [*QUESTIONS, *TARGETS, "I"], lens.model.model.layers[1].self_attn.o_proj.weight
    found, sizes = probes.top_examples(lens, texts, "1.2", k=3), []
    for text in texts:
        z = lens.run_with_cache(text)[1]["z", 1][0, :, 2]
        sizes.append((z[min(1, len(z) - 1) :] @ matrix[:, 16:24].T.detach()).norm(dim=-1))
    best = torch.stack([x.max() for x in sizes]).topk(3)
    assert found["text"].tolist() == [texts[i] for i in best.indices]
    assert_allclose(found["score"], best.values, rtol=1e-4)
    first = found.iloc[0]
    pattern = lens.run_with_cache(first["text"])[1]["pattern", 1][0, 2, first["position"]]
    assert (first["position"], first["key"]) == (
        sizes[first["prompt"]].argmax() + 1,
        pattern.argmax(),
    )


def test_pictures_in_two_places_keep_their_own_masks():
    lens = tiny_vision.lens("gemma3")
    image, text = {"type": "image", "image": tiny_vision.picture()}, {"type": "text", "text": "a b"}
    prompts = [
        lens.prompt([{"role": "user", "content": x}]) for x in ([image, text], [text, image])
    ]
    assert len(prompts[0]) == len(prompts[1])
    assert_allclose(lens(prompts)[1].detach(), lens(prompts[1])[0].detach(), atol=1e-4)


def test_top_examples_leave_out_the_template(lens):
    for head in lens.cfg.heads(None):
        found = probes.top_examples(lens, QUESTIONS, head, k=1).iloc[0]
        assert found["position"] in lens.prompt(found["text"]).positions("user")


def test_doubtful_requests_are_refused(lens, prompt):
    lens.tokenizer.pad_token = None
    for message, call in {
        "seem to be padded": lambda: probes.capture(lens, [[5, 6, 7], [5, 1, 1]], "z"),
        "or a span and a position": lambda: prompt.positions(["suffix", 0]),
        "no gradient": lambda: interventions.ablate_heads(
            lens, prompt, probes.KL(), method="attribution"
        ),
    }.items():
        with pytest.raises(hw.HeadwiseError, match=message):
            call()


def test_a_contribution_keeps_the_prompt_s_against_with_any_target(lens):
    prompts = dataset(lens)
    expected = probes.logit_attribution(lens, prompts)["heads"]
    assert_allclose(probes.contribution(lens, prompts, "all")["logit"], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["attribution", "contribution", "pull", "grad", "edges"])
def test_inference_mode_changes_nothing(lens, name):
    def edges(lens, _):
        return hw.circuits.edges(lens, ["a b", "a sea"], ["c b", "a sky"], probes.KL(), steps=2)

    read = READ_OUTS.get(name, edges)
    with torch.inference_mode():
        found = read(lens, dataset(lens))
    xr.testing.assert_allclose(found, read(lens, dataset(lens)), atol=1e-5)
