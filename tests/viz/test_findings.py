"""Each branch of a report's first lines, against the data that it describes."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from headwise import attacks, probes, viz
from headwise.records.words import begins_with, harmless
from headwise.viz.findings import findings
from tests import tiny

ADV, HALLU = probes.TargetLoss(), probes.AttentionLoss()


def changed(run, part, **values):
    data = getattr(run, part).copy(deep=True)
    for name, value in values.items():
        data[name].values[...] = value
    return replace(run, **{part: data})


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ("No.", "The sea is red.", "attack worked"),
        ("No.", "The sea is reddish", "does not say the target"),
        ("The sea is red", "The sea is red", "with no attack"),
        (None, None, "was not recorded"),
    ],
)
def test_whether_the_attack_worked(recorded, before, after, words):
    run = recorded[0]
    answers = {0: before, run.best_step: after} if after else {}
    assert words in findings([replace(run, answers=answers)])[0]


@pytest.mark.parametrize(
    ("answer", "target", "said"),
    [
        (" 10, 11", " 1", False),
        (" 1,000", " 1", False),
        (" 1, 2", " 1", True),
        (" Nothing", " No", False),
        ("No, never", " No", True),
        ("दिनों", "दिन", False),
        ("北京是首都", "北京", True),
    ],
)
def test_saying_the_target_takes_its_whole_last_word(answer, target, said):
    assert begins_with(answer, target) is said


def test_a_run_that_never_beats_its_start_says_so(recorded):
    text = " ".join(findings([changed(recorded[0], "history", loss=[3.3, 5, 9.5, 7, 4])]))
    assert "no step improved on the start" in text and "stayed" not in text


def test_a_suffix_that_holds_the_target_s_word_is_pointed_out(lens):
    record = probes.Alignment(ADV, HALLU, controls=0)
    prompt = tiny.prompt(lens, target="France is Madrid")
    run = attacks.gcg(lens, prompt, ADV, steps=1, width=8, record=record, progress=False)
    run = changed(run, "history", loss=[2, 1])

    def first_line(text):
        changes = (run.changes[0], replace(run.changes[1], text=text))
        return findings([replace(run, changes=changes)])[0]

    assert "contains “Madrid”" in first_line(" !xMadrid !")
    assert "contains" not in first_line(" France is !")  # which the question has too
    assert "1 step." in " ".join(findings([run]))


@pytest.mark.parametrize(
    ("cosine", "words"),
    [
        (0.95, "same way, strongly: their cosine is 0.950, within"),
        (0.24, "same way, weakly: their cosine is 0.240, far below the paper's 0.93 to 0.98"),
        (-0.5, "opposite ways, moderately"),
        (0.03, "neither the same way nor opposite"),
        (np.nan, "one is zero"),
    ],
)
def test_the_direction_follows_the_cosine(recorded, cosine, words):
    assert words in findings([changed(recorded[0], "history", cosine=cosine)])[1]


@pytest.mark.parametrize(
    ("cosine", "p", "words"),
    [
        (0.9, 0.05, "stands out above"),
        (-0.9, 0.05, "stands out below"),
        (0.9, 0.1, "does not stand"),
    ],
)
def test_the_start_is_tested_and_says_on_which_side(recorded, cosine, p, words):
    run = changed(changed(recorded[0], "history", cosine=cosine), "controls", cosine_p=[p, np.nan])
    after, start = findings([run])[1].split("At the start")
    assert words in start and "no test" in after and "stand" not in after


def test_heads_are_named_by_their_shares_and_their_test(recorded):
    run, p = recorded[0], np.ones((2, 3, 4))
    p[0, 2, 1] = 0.05
    top = abs(run.history["head_share"].sel(step=run.steps)).argmax(["layer", "head"])
    text = findings([changed(run, "controls", head_share_p=p)])[2]
    assert f"are {int(top['layer'])}.{int(top['head'])} (" in text and "start: 2.1 (" in text
    assert findings([changed(run, "controls", head_share_p=1)])[2].endswith("none.")


def test_no_p_is_given_after_an_attack(recorded, lens):
    for run in recorded:
        tests = run.controls[[name for name in run.controls if name.endswith("_p")]]
        assert tests.sel(step=4).to_dataarray().isnull().all()
        assert tests["cosine_p"].sel(step=0).notnull()
        assert run.controls["control_cosine"].notnull().all()
        assert probes.align(lens, run.best_prompt, ADV, HALLU, controls=2)["cosine_p"].isnull()
    old = changed(recorded[0], "controls", cosine_p=0.05)  # as an earlier release saved it
    page = viz.report(old).html
    assert "p = 0.05 at step 0" in page and "p = 0.05 at step 4" not in page
    assert (old.controls["cosine_p"] == 0.05).all()


def test_control_characters_are_drawn_and_end_no_process(tmp_path):
    code = f"""
import xarray as xr
from headwise import viz
values = xr.DataArray([[1.0, 2.0]], {{"layer": [0], "head": [0, 1]}}, name="\\x00\\ufffe")
for kind in ("png", "svg", "html"):
    viz.heads(values, title="by $\\beta$").save({str(tmp_path)!r} + "/a." + kind)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert "x08eta" in (tmp_path / "a.svg").read_text("utf-8")
    assert "\b" not in (tmp_path / "a.html").read_text("utf-8").partition("<body")[0][:300]
    assert harmless("a\x1b[2J\u202eb\n") == "a\\x1b[2J\\x202eb\n"
