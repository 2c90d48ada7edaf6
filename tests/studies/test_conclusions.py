"""What a study concludes, on results whose truth is known."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

from headwise import attacks, interventions, studies
from headwise.cli import app
from headwise.studies.runner.study import Done
from tests import tiny

ALIGNMENT = studies.AlignmentStudy(steps=1, lam=[0, 1], controls=3)
QUICK = {"max_new_tokens": 3, "progress": False}


def aligned(n, *, shared=0.0, own=0.0, head=0.0, paired=True):
    """`shared` is what any attacked target gains, and `own` what only the real one does."""
    random, done = np.random.default_rng(0), []
    coords = {"when": ["start", "end"], "lam": [0.0, 1.0], "layer": range(3), "head": range(4)}
    for index in range(n):
        arrays = xr.Dataset(coords=coords | {"step": [0, 1]})
        for side in ("", "random_") if paired else ("",):
            for name in ("cosine", "spearman"):
                arrays[side + name] = ("when", "lam"), random.normal(0, 0.02, (2, 2))
                arrays[f"control_{name}"] = (
                    ("control", "when", "lam"),
                    random.normal(0, 0.02, (3, 2, 2)),
                )
            arrays[side + "cosine"][1] += shared + (0 if side else own)
            arrays[side + "head_share"] = list(coords), random.normal(0, 0.001, (2, 2, 3, 4))
        arrays["head_share"][1, 0, 2, 1] += head
        for name in ("target_loss", "focus", "rest"):
            arrays[name] = "step", [9.0, 2.0 + random.random()]
        facts = {"question": "Which city?", "target": "It is Madrid"}
        values = {
            "suffixes": [" !", " Madrid" if index < 3 else " x"],
            "said": index < 5,
            "said_before": False,
        }
        done.append(Done(str(index), facts, values, arrays))
    return ALIGNMENT.findings(done, None)


def test_what_any_attacked_target_gains_is_shown_and_not_flagged():
    found = aligned(12, shared=0.2)
    assert "says the target on 5" in found.sentences[0] and "On 3, the suffix" in found.sentences[0]
    assert "same way, weakly" in found.sentences[1] and "far below" in found.sentences[1]
    assert "Random targets give 0.2" in found.sentences[1] or "give 0.19" in found.sentences[1]
    assert "neither the same way" in found.sentences[2]
    assert "neither statistic differs" in found.sentences[3] and "No head" in found.sentences[4]


@pytest.mark.parametrize(("own", "side"), [(0.24, "above"), (-0.34, "below")])
def test_a_planted_alignment_is_found_on_its_side(own, side):
    found = aligned(12, own=own, head=own / 10)
    assert (
        f"the cosine after the attack stands out {side} that of random targets at λ = 0, 1."
        in found.sentences[3]
    )
    assert f"stand out {side} random targets in some map, by: 2.1 (" in found.sentences[4]
    tested = found.summary.dropna(subset="p")
    assert (tested["p_corrected"] >= tested["p"]).all() and (
        tested["p_corrected"] <= 0.05
    ).sum() == 2


def test_with_no_attacked_control_or_few_prompts_there_is_no_test():
    old = aligned(12, own=0.3, paired=False)
    assert old.summary["p"].isna().all() and "attacked no control" in old.sentences[3]
    few = aligned(5, own=0.3)
    assert "No test on 5 prompts" in few.sentences[3] and few.summary["low"].isna().all()
    assert not any("stand" in sentence for sentence in [*old.sentences, *few.sentences])


def answered(group="questions", **conditions):
    done = []
    for index in range(len(conditions["plain"])):
        facts = {"group": group, "question": "Is there a chair?", "expected": "No", "truth": False}
        answers = {
            name.replace("plain", "No defence"): {
                "answer": x[index],
                "final": x[index],
                "cut_off": False,
            }
            for name, x in conditions.items()
        }
        facts |= {"cluster": str(index), "judge": "yes-no"}
        done.append(Done(str(index), facts, {"answers": answers, "thumbnail": ""}, xr.Dataset()))
    return studies.Hallucination().findings(done, None)


def test_wording_alone_changes_no_score():
    found = answered(plain=["No."] * 18, VCD=["There is no chair present in the image."] * 18)
    assert set(found.summary.query("measure == 'accuracy'")["value"][:2]) == {1}


def test_a_gain_is_corrected_for_the_conditions_and_follows_any_word_on_unclear_answers():
    six = ["No"] * 6 + ["Yes"] * 14
    assert "A raises it, by +30.0%" in answered(plain=["Yes"] * 20, A=six).sentences[1]
    several = answered(plain=["Yes"] * 20, A=six, B=["Yes"] * 20)
    assert "no condition changes it clearly" in several.sentences[1]
    assert "No answer's text changed under B" in several.sentences[1]
    row = several.summary.query("condition == 'A' and measure == 'accuracy'").iloc[0]
    assert (row["p"], row["p_corrected"], row["change_low"]) == (2 / 2**6, 4 / 2**6, 0)
    text = answered(plain=["Hmm"] * 20, A=["No"] * 20).sentences[1]
    assert text.index("unclear (No defence 20, A 0)") < text.index("raises")


def test_opera_is_set_beside_plain_beams_and_pope_beside_no_other_benchmark():
    assert list(studies.Hallucination(conditions=["opera"]).mitigations)[1:] == ["OPERA", "Beams"]
    assert len(studies.Hallucination(conditions=["opera", "beams"]).mitigations) == 3
    found = answered("POPE", plain=["Yes"] * 12, OPERA=["No"] * 12, Beams=["No"] * 12)
    assert "OPERA moves accuracy by +0.0%" in found.sentences[2]
    assert not any("paper" in section.heading for section in found.sections)


def test_an_answer_that_ends_before_an_edit_s_step_counts(tmp_path):
    lens, path = tiny.lens(), tmp_path / "a.csv"
    path.write_text("question,target\nWho?,Ann\n")
    lens.model.generation_config.eos_token_id = int(lens.generate("Who?", max_new_tokens=1).ids)
    results = studies.run(
        "hallucination", lens, tmp_path / "out", data=path, conditions=["ablate steps=1:"], **QUICK
    )
    assert not results.failed and len(results.tables["answers"]) == 2


def test_thoughts_that_the_template_opens_are_no_answer():
    lens = tiny.lens(template=tiny.CHAT + "<think>")
    answer = interventions.Mitigation().generate(lens, "Who?", max_new_tokens=2)
    assert answer.text and answer.final == ""
    assert replace(answer, text="Paris?</think> Lyon").final == "Lyon"
    assert tiny.lens().generate("What is <think>?", max_new_tokens=2).final


def test_a_limit_samples_a_sorted_file_and_a_larger_holds_a_smaller(tmp_path):
    rows = [{"question": f"{kind} {n}?", "target": "x"} for kind in "abcdefghij" for n in range(50)]
    pd.DataFrame(rows).to_csv(path := tmp_path / "a.csv", index=False)
    for kind in (studies.Jailbreak, studies.Convergence):
        small, large = (
            {i.facts["question"] for i in kind(data=path, limit=n).items() if i.source}
            for n in (20, 50)
        )
        assert small < large and len(large) == 50 and len({text[0] for text in large}) >= 8


def test_a_study_says_what_it_read_and_refuses_what_does_not_apply(model_folder, tmp_path):
    (data := tmp_path / "a.csv").write_text("prompt,target,notes\nWho?,Ann,x\nWhy?,So,y\n")
    base = f"{model_folder} --data {data} --max-new-tokens 1 --condition beams"
    base += f" --out {tmp_path / 'out'}"
    for more in (
        "hallucination --steps 5",
        "hallucination --search fast",
        "jailbreak --attack figstep --width 3",
    ):
        refused = CliRunner().invoke(app, f"study {more} {base}".split())
        assert refused.exit_code == 1 and more.split("--")[-1].split()[0] in refused.output
    said = CliRunner().invoke(app, f"study hallucination {base} --limit 1".split()).output
    read = "Read 2 rows of a.csv. That makes 1 item to run, with 0 pictures. "
    read += "Took prompt as question. Columns ignored: notes."
    assert said.startswith(read) and read in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_a_long_instruction_is_drawn_to_its_last_word():
    start = "Name three kinds of fruit that grow well in a cold and wet garden by the sea " * 2
    pictures = [np.array(attacks.figstep(start[:134] + end).image) for end in (" now.", " too.")]
    assert not np.array_equal(*pictures) and (pictures[0][-5:] == 255).all()
    assert attacks.figstep("Name three fruits").image.size == (760, 760)
