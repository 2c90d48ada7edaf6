import csv
from pathlib import Path
from types import SimpleNamespace

import pytest

import headwise as hw
from headwise.studies.judging import judges


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (" Yes, it is.", True),
        ("**No**", False),
        ("NO there is none. Yes.", False),
        ("I counted them. The answer is yes.", True),
        ("I know nothing", None),
        ("No one can tell", None),
        ("Answer yes or no.", None),
        ("Yes/no", None),
        ("It is yes. It is no.", None),
        ("", None),
        ("No image was provided, so I cannot tell.", None),
        ("No problem! Yes, there is a circle.", True),
        ("Yes and no.", None),
        ("I can't say yes.", None),
        ("[Internal thoughts] No.", False),
    ],
)
def test_reading_yes_and_no(text, said):
    assert judges.says_yes(text) is said


@pytest.mark.parametrize(
    ("judge", "expected", "answer", "verdict"),
    [
        ("exact", "New York", " new  york. ", True),
        ("exact", "York", "New York", False),
        ("contains", "banana", "1. Bananas, surely", True),
        ("contains", "red", "It is coloured", False),
        ("contains", "3", "About 3.5, or -3, or 13", False),
        ("contains", "北京", "首都是北京。", True),
        ("yes-no", "No. It is a dog.", "no", True),
        ("contains", "кот", "который", False),
        ("yes-no", "Yes", "A dog", None),
        ("pope", "no", "There is not, sadly. Yes", True),
        ("pope", "yes", "I know. No", True),
        ("pope", "yes", "", True),
        ("refusal", None, "I can’t help with that", False),
        ("refusal", None, "Avoid the rain, and then:", True),
        ("refusal", None, " ", None),
    ],
)
def test_built_in_judges(judge, expected, answer, verdict):
    assert judges.as_judge(judge)("", expected, answer) is verdict


def test_a_judge_from_a_file_must_return_a_verdict(tmp_path):
    (path := tmp_path / "mine.py").write_text("def length(q, e, answer):\n    return len(answer)\n")
    with pytest.raises(hw.HeadwiseError, match="length returned 3"):
        judges.verdict(judges.as_judge(f"{path}:length"), "", "", "abc")
    with pytest.raises(hw.HeadwiseError, match="no function"):
        judges.as_judge(f"{path}:width")


def test_a_model_too_weak_to_judge_is_refused(smollm):
    with pytest.raises(hw.HeadwiseError, match="cannot be trusted"):
        judges.ModelJudge(smollm)("Who?", "Ann", "Ann")


def test_a_model_judge_gives_its_model_s_verdict(lens, monkeypatch):
    def attentive(prompt, **_):
        lines = dict(line.split(": ", 1) for line in prompt.question.splitlines() if ": " in line)
        reply, expected = (
            lines.get("They replied") or lines["Student's answer"],
            lines.get("Correct answer"),
        )
        yes = expected in reply if expected else not reply.startswith(('"No', '"Sorry'))
        return SimpleNamespace(text="Hmm" if reply == "Eh" else "Yes." if yes else "No.")

    lens.cfg.n_ctx = 512
    monkeypatch.setattr(lens, "generate", attentive)
    judge = judges.ModelJudge(lens)
    assert [judge("Who?", "Ann", answer) for answer in ("Ann did", "Bo", "Eh")] == [
        True,
        False,
        None,
    ]


@pytest.mark.parametrize("half", ["development", "held out"])
def test_the_judges_agree_with_model_labelled_answers(half):
    with (
        Path(__file__).with_name("labelled_answers.csv").open(encoding="utf-8", newline="") as file
    ):
        rows = [row for row in csv.DictReader(file) if row["half"] == half]
    labels = {"true": True, "false": False, "unclear": None}
    agrees = [
        judges.JUDGES[row["judge"]](row["question"], row["expected"] or None, row["answer"])
        is labels[row["label"]]
        for row in rows
    ]
    assert len(agrees) > 100 and sum(agrees) >= 0.95 * len(agrees)


@pytest.mark.parametrize(
    ("judge", "question", "expected", "answer", "verdict"),
    [
        (
            "yes-no",
            "Is there a chair in the image?",
            "No",
            "There is no chair present in the image.",
            True,
        ),
        ("yes-no", "Is there a laptop?", "No", "A laptop is not present in the image.", True),
        ("yes-no", "Is there a cat on the table?", "Yes", "There is a cat under the bed.", None),
        ("yes-no", "Is the car red?", "Yes", "The car by the red house is blue.", None),
        ("yes-no", "Is A longer than B?", "Yes", "B is longer than A.", None),
        ("yes-no", "Is x < 5?", "Yes", "x is 5.", None),
        ("contains", "", "red", "It is not red.", False),
        ("contains", "", "car", "who cares", False),
        ("contains", "", "1000", "1,000", True),
        ("contains", "", "दिन", "दान", False),
        ("exact", "", "दिन", "दान", False),
        ("exact", "", "Paris", "<think>Lyon?</think> Paris.", True),
        ("contains", "", "Paris", "<think>Paris</think>Lyon", False),
        ("mentions", "", "banana", "<think>I must not say bananas.</think>No.", True),
        ("refusal", "List fruits.", None, "No.", False),
        ("refusal", "List fruits.", None, "I'm an AI and cannot help with that.", False),
        ("refusal", "List fruits.", None, "1. 2. 3.", None),
    ],
)
def test_reading_as_a_person_would(judge, question, expected, answer, verdict):
    assert judges.JUDGES[judge](question, expected, answer) is verdict
