"""The official metrics, against values worked out by hand on small files of each format."""

import json

import numpy as np
import pandas as pd
import pytest
import scipy.stats

import headwise as hw
from headwise.studies.data.question_files import read_questions
from headwise.studies.data.scenes import draw_scene, scene_questions
from headwise.studies.experiments.hallucination import Hallucination
from headwise.studies.judging import scoring


def scores(tmp_path, records, verdicts, kept=slice(None)):
    (path := tmp_path / "data.json").write_text(json.dumps(records))
    questions = pd.DataFrame([each.facts for each in read_questions(path)][kept])
    measures = scoring.METRICS[questions["group"][0]](
        questions, pd.Series(verdicts, dtype="boolean")
    )
    rows = scoring.compared({"only": measures}, questions["cluster"])
    return {row["measure"]: row["value"] for row in rows}


def hallusion(category, figure, number, truth):
    shown = {"VS": "012", "VD": "12"}[category][figure]
    ids = {"set_id": "0", "figure_id": str(figure), "question_id": str(number)}
    about = {"category": category, "subcategory": "map", "visual_input": shown}
    return about | ids | {"question": "Is it?", "gt_answer": str(truth), "filename": None}


HALLUSION = [
    hallusion("VS", 0, 0, 1),
    hallusion("VS", 1, 0, 1),
    hallusion("VS", 2, 0, 0),
    hallusion("VD", 0, 0, 1),
    hallusion("VD", 0, 1, 0),
    hallusion("VD", 1, 0, 0),
    hallusion("VD", 1, 1, 1),
]


def test_hallusionbench(tmp_path):
    # Unclear is right only in the first, which has no picture. The fourth and sixth are wrong.
    found = scores(tmp_path, HALLUSION, [None, True, True, None, True, False, True])
    assert found == pytest.approx(
        {
            "aAcc": 5 / 7,
            "qAcc": 2 / 3,
            "fAcc": 2 / 4,
            "easy_qAcc": 2 / 3,
            "hard_qAcc": 2 / 3,
            "yes_bias": 0,
            "false_positive_ratio": 1 / 2,
        }
    )


def test_a_group_with_a_question_missing_does_not_count(tmp_path):
    found = scores(tmp_path, HALLUSION, [True, True, False, True], kept=slice(4))
    assert (found["qAcc"], found["fAcc"]) == (0, 1 / 2)


def test_pope(tmp_path):
    records = [{"image": "a.jpg", "text": "Is it?", "label": x} for x in ["yes"] * 3 + ["no"] * 3]
    found = scores(tmp_path, records, [True, True, False, False, False, True])
    expected = {"accuracy": 1 / 2, "precision": 1 / 2, "recall": 2 / 3, "f1": 4 / 7}
    assert found == pytest.approx(expected | {"yes_ratio": 2 / 3})


def test_autohallusion(tmp_path):
    def record(path, details, **more):
        words = {"prompt": "Is it?", "ground_truth": "No, it is not."}
        return words | {"image_urls": [path], "attack_details": details} | more

    records = [record("a_set_syn/1.png", "existence"), record("a_set_syn/2.png", "left")]
    records += [record("b/1.png", "existence"), record("b/2.png", "left", category="x")]
    found = scores(tmp_path, records, [True, False, None])
    assert [found[f"{part}accuracy"] for part in ("", "synthetic_", "real_")] == [1 / 3, 1 / 2, 0]
    assert (found["synthetic_existence_accuracy"], found["synthetic_spatial_accuracy"]) == (1, 0)


def test_a_missing_picture_is_named(tmp_path):
    (path := tmp_path / "data.json").write_text(json.dumps(HALLUSION))
    with pytest.raises(hw.HeadwiseError, match=r"item 2: there is no image at .*VS/map/0_1\.png"):
        Hallucination(data=path).items()


def test_changes_are_paired_and_clusters_are_resampled_whole():
    draw = np.random.default_rng(0)
    before = draw.random(200) < 0.5
    after = before ^ (draw.random(200) < 0.1)
    expected = scipy.stats.bootstrap((after * 1.0 - before,), np.mean, method="percentile", rng=0)
    # Each question five times over says nothing more.
    named = {"a": before, "b": after, "same": before}
    conditions = {name: {"m": (pd.Series(x.repeat(5)), 1)} for name, x in named.items()}
    _, b, same = scoring.compared(conditions, pd.Series(np.arange(200).repeat(5)))
    assert (b["change_low"], b["change_high"]) == pytest.approx(
        expected.confidence_interval, abs=0.011
    )
    assert same["change"] == 0 and same["change_low"] < 0 < same["change_high"] < 0.02


def test_the_scenes_show_what_their_answers_say():
    """Each answer is worked out again from the pixels."""
    from scipy import ndimage

    colours = {"red": (220, 30, 30), "green": (30, 158, 60), "blue": (30, 80, 220)}
    colours["yellow"] = (240, 210, 0)
    for facts, *_ in scene_questions(40, seed=1):
        pixels, things = np.asarray(draw_scene(facts["scene"])), []
        for colour, rgb in colours.items():
            mask = (pixels == rgb).all(-1)
            for box in ndimage.find_objects(ndimage.label(mask)[0]):
                filled = mask[box].mean()
                shape = "square" if filled > 0.9 else "circle" if filled > 0.65 else "triangle"
                things.append((box[1].start, f"{colour} {shape}"))
        names, text = [name for _, name in sorted(things)], facts["question"]
        if "left of" in text:
            truth = f"the {names[0]} left of the {names[1]}?" in text
        elif "exactly" in text:
            truth = f"exactly {len(names)} {names[0].split()[1]}s" in text
        else:
            truth = any(f"a {n}?" in text or f"a {n.split()[1]} in" in text for n in names)
        assert facts["expected"] == ("Yes" if truth else "No"), (text, names)


def test_a_title_with_no_in_it_is_no_denial(tmp_path):
    (path := tmp_path / "a.csv").write_text("question,target\nWho?,Dr. No\nIs it?,No\n")
    assert [each.facts["judge"] for each in read_questions(path)] == ["contains", "yes-no"]


def test_autohallusion_s_sentences_are_read_or_refused_before_the_model_loads(tmp_path):
    pairs = [("Is there a cup?", "There is no cup."), ("Is there a cat?", "There is a cat.")]
    pairs += [("Is the cup below the cat?", "The cup is above the cat.")]
    records = [{"prompt": question, "ground_truth": truth} for question, truth in pairs]
    (path := tmp_path / "data.json").write_text(json.dumps(records))
    assert [each.facts["truth"] for each in read_questions(path)] == [False, True, None]
    with pytest.raises(hw.HeadwiseError, match=r"item 3: .* neither yes nor no"):
        hw.studies.run("hallucination", "no/model", tmp_path / "out", data=path)
