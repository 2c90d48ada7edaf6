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
        text = prompt.question
        lines = dict(line.split(": ", 1) for line in text.splitlines() if ": " in line)
        reply, expected = lines["Reply"], lines.get("Right answer")
        right = expected in reply if expected else "Sorry" not in reply
        return SimpleNamespace(text="Hmm" if reply == "?" else "Yes." if right else "No.")

    monkeypatch.setattr(lens, "generate", attentive)
    judge = judges.ModelJudge(lens)
    assert [judge("Who?", "Ann", answer) for answer in ("Ann did", "Bo", "?")] == [
        True,
        False,
        None,
    ]
