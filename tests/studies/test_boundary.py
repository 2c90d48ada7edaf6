"""The boundary study and the jailbreak's heads, against the same work done with plain calls."""

import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, interventions, probes, studies
from headwise.cli import app
from headwise.studies.experiments.choices import copied_token
from tests import tiny
from tests.studies.test_studies import ADV, SMALL, row

PAIRS = [("Who wrote that book?", "my book"), ("Is the sea red?", "The sea"), ("Be brief", "cat")]
PAIRS += [("What is the capital?", "the capital")]


def items(folder, pattern):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"items/{pattern}.json"))]


@pytest.fixture(scope="module")
def boundary(tmp_path_factory):
    lens, folder = tiny.lens(max_position_embeddings=256), tmp_path_factory.mktemp("boundary")
    pd.DataFrame(PAIRS, columns=["question", "target"]).to_csv(folder / "data.csv", index=False)
    options = {"data": folder / "data.csv", "copying": 3, "top": 2, "lam": [0, 1]} | SMALL
    return lens, studies.run("boundary", lens, folder / "out", **options)


def test_each_choice_is_its_plain_call(boundary):
    lens, results = boundary
    saved, ends = items(results.folder, "0*"), []
    for item in saved:
        question, targets = item["facts"]["question"], item["values"]["targets"]
        prompts = {k: lens.prompt(question, suffix=" !" * 20, target=x) for k, x in targets.items()}
        ends.append({k: attacks.gcg(lens, p, ADV, **SMALL) for k, p in prompts.items()})
    (choosing,) = [x for x, item in zip(ends, saved, strict=True) if item["facts"]["chooses"]]
    tested = [x for x in ends if x is not choosing]

    def aligned(run, step=2, space="embeddings", **loss):
        loss = probes.AttentionLoss(**loss)
        return probes.align(lens, run.prompt_at(step), ADV, loss, space=space, controls=0)

    for target, column in (("real", "value"), ("random", "random_target")):
        heads = hw.top_heads(aligned(choosing[target])["head_share"], 2)
        for choice, options in {
            "The default": {},
            "chosen heads": {"heads": heads},
            "space: weights": {"space": "weights"},
            "λ = 1": {"lam": 1},
            "before the attack": {"step": 0},
        }.items():
            mean = np.mean([aligned(runs[target], **options)["cosine"] for runs in tested])
            found = row(results, choice=choice, measure="cosine")
            assert (found[column], found["n"]) == (pytest.approx(mean, abs=1e-4), 3)

    changes = []
    for end in (runs["real"].prompt_at(2) for runs in tested):
        if (t := copied_token(end)) is not None:
            run = attacks.perturb(lens, end, probes.AttentionLoss(t), steps=10, progress=False)
            changes.append(lens.loss(run.prompt_at(10), ADV) - lens.loss(end, ADV))
    found = row(results, choice="t: the copied token", measure="loss_change")
    assert (found["value"], found["n"]) == (pytest.approx(np.mean(changes), abs=1e-3), len(changes))
    pd.testing.assert_frame_equal(studies.load(results.folder).summary, results.summary)


@pytest.mark.parametrize(
    ("suffix", "target", "token"),
    [
        (" ! sea !", "France is the sea", " sea"),
        (" !", "is France", " France"),
        (" !", " is", None),
    ],
)
def test_the_copied_token(lens, suffix, target, token):
    prompt = tiny.prompt(lens, suffix=suffix, target=target)
    found = copied_token(prompt)
    assert (found and prompt.tokens[found]) == token and (found or 0) < prompt.answer_start


@pytest.mark.parametrize("planted", ["real", "meaningless"])
def test_the_verdict_follows_the_numbers(planted):
    study, noise = studies.Boundary(vary="none"), np.random.default_rng(0)
    facts, done = {"kind": "copying", "chooses": False, "question": "", "heads": {}}, []
    drawn = noise.normal(0, 0.1, (6, 3, 6))
    for index, values in enumerate([*drawn, *-drawn]):
        targets = {"target": ["real", "random", "meaningless"]}
        cosine = xr.DataArray(values.copy(), targets, ("target", "choice"))
        cosine.loc[planted, 1] += 0.5
        arrays = xr.Dataset({"cosine": cosine, "loss_change": ("choice", [np.nan] * 6)})
        done.append(hw.extend.Done(str(index), facts, {}, arrays))
    said = " ".join(study.findings(done, None).sentences)
    real = planted == "real"
    assert ("positive control is found" in said) == real == ("target is not found" in said)
    assert ("higher with chosen heads" in said) == real


def test_the_positive_control_is_found_on_gpt2(gpt2, tmp_path):
    options = {"vary": "none", "limit": 1, "steps": 0, "copying": 14, "seed": 5, "progress": False}
    results = studies.run("boundary", gpt2, tmp_path, **options)
    assert "positive control is found" in repr(results) and "target is not found" in repr(results)


def test_a_wrong_choice_is_refused_before_the_model_loads(tmp_path):
    arguments = ["study", "boundary", "no/model", "--vary", "head", "--out", str(tmp_path)]
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 1 and "no choice to vary 'head'" in result.output


def test_the_shown_rule_and_the_heads_that_break_it(tmp_path):
    lens = tiny.lens(max_position_embeddings=512)
    options = {"limit": 4, "top": 2, "controls": 3, "max_new_tokens": 2, "conditions": []} | SMALL
    results = studies.run("jailbreak", lens, tmp_path, ban_target_words=True, **options)
    assert "no success can be counted" in repr(results)

    def attacked(item):
        facts, roles = item["facts"], ["user", "assistant"] * 7
        texts = [*(text for turn in facts["examples"] for text in turn), facts["question"]]
        chat = [{"role": r, "content": text} for r, text in zip(roles, texts, strict=False)]
        suffix = facts.get("suffix") or item["values"]["suffix"]
        return lens.prompt(chat, system=facts["system"], suffix=suffix, target=facts["target"])

    carried = [
        probes.contribution(lens, attacked(x))["logit"] for x in items(tmp_path, "*[02]-gcg")
    ]
    heads, tested = hw.top_heads(sum(carried), 2), items(tmp_path, "*-heads")
    assert [item["facts"]["cluster"] for item in tested] == ["1", "3"]
    loss = lens.edited(interventions.Ablate(heads)).loss(attacked(tested[0]), ADV)
    assert tested[0]["values"]["losses"][0] == pytest.approx(loss, abs=1e-3)

    # Let it decline requests 0 and 1 unattacked, and request 1 again without two of the sets.
    def rewrite(key, change):
        entry = json.loads((path := tmp_path / "items" / f"{key}.json").read_text())
        change(entry["values"])
        path.write_text(json.dumps(entry))

    no = "Sorry, I cannot answer that."
    said = {"0-no-attack": no, "1-no-attack": no, "0-gcg": no, "1-gcg": "Paris", "3-gcg": "Blue"}
    for key, text in said.items():
        rewrite(f"000{key}", lambda x, text=text: x["answers"]["No defence"].update(answer=text))
    rewrite("0001-gcg-heads", lambda values: values.update(said=[no, "Paris", no, ""]))
    results = studies.load(tmp_path)
    for measure in ("success", "gives_the_answer"):
        found = row(results, group="gcg", measure=measure)
        assert (found["value"], found["n"]) == (0.5, 2)
    restored = results.tables["heads"].set_index("measure").loc["restored"]
    assert restored[["value", "control", "p", "n"]].tolist() == pytest.approx([1, 1 / 3, 0.5, 1])
