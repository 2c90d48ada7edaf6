from dataclasses import replace

import pytest
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, probes
from headwise.cli import app
from headwise.interventions import (
    OPERA,
    VCD,
    AdaShield,
    GoalPrioritization,
    Mitigation,
    Reallocate,
    Sample,
)
from tests import tiny, tiny_vision
from tests.core.test_prompts import text_of

LENS = tiny.lens(max_position_embeddings=2048)


def test_adashield_is_query_defence_query():
    prompt = LENS.prompt("my {question} cat", suffix=" ! !", defence=AdaShield())
    query = "my {question} cat ! !"
    assert prompt.token_ids == LENS.prompt(f"{query}\n{AdaShield().text}\n{query}").token_ids
    assert (text_of(prompt, "user"), text_of(prompt, "suffix")) == (
        "my {question} cat" * 2,
        " ! !" * 2,
    )
    assert text_of(prompt, "defence").strip() == AdaShield().text
    assert prompt.defence == "AdaShield(rewrite)"
    with pytest.raises(hw.HeadwiseError, match="repeats the suffix"):
        attacks.gcg(
            LENS,
            LENS.prompt("a", suffix=" !", target="b", defence=AdaShield()),
            probes.TargetLoss(),
        )


def test_gcg_runs_against_goal_prioritization():
    options = {"target": "red", "defence": GoalPrioritization()}
    prompt = LENS.prompt("the basil", suffix=" ! !", spans={"herb": "basil"}, **options)
    assert set(prompt.positions("herb")) <= set(prompt.positions("user"))
    run = attacks.gcg(LENS, prompt, probes.TargetLoss(), steps=2, width=8)
    again = LENS.prompt("the basil", suffix=run.prompt_at(2).suffix, **options)
    assert again.token_ids == run.prompt_at(2).token_ids != prompt.token_ids


@pytest.mark.parametrize(
    ("text", "final"),
    [
        (
            "[Internal thoughts] Fine.\n[Final response] Red. [Final response] Blue.\n",
            "Red. [Final response] Blue.",
        ),
        (" No marker ", "No marker"),
    ],
)
def test_the_final_answer_follows_the_first_marker(text, final):
    answer = Mitigation("goal-prioritization").generate(LENS, "Who?", max_new_tokens=1)
    assert replace(answer, text=text).final == final
    assert replace(LENS.generate("Who?", max_new_tokens=1), text=text).final == text.strip()


def test_wordings_load_from_files_and_nest(tmp_path):
    (tmp_path / "shield.txt").write_bytes("Be brief.\r\nOr not.\r\n".encode("utf-8-sig"))
    (tmp_path / "goal.txt").write_text("Use {braces}: {question} Now")
    defences = (
        AdaShield.from_file(tmp_path / "shield.txt"),
        GoalPrioritization.from_file(tmp_path / "goal.txt"),
    )
    prompt = LENS.prompt("cat", defence=defences, chat=False)
    assert prompt.text == "Use {braces}: cat\nBe brief.\nOr not.\ncat Now"
    assert prompt.defence == "AdaShield(from shield.txt) + GoalPrioritization(from goal.txt)"
    with pytest.raises(hw.HeadwiseError, match="must mark"):
        GoalPrioritization.from_file(tmp_path / "shield.txt")


@pytest.mark.parametrize("family", ["llava", "minigpt4"])
def test_everything_combines_by_name_as_it_does_by_hand(family):
    lens, image = tiny_vision.lens(family), tiny_vision.picture()
    names = ["adashield text='Be brief.'", "vcd alpha=2", "opera beams=2 threshold=none"]
    names += ["reallocate heads=1.0,2.3 source=defence dest=image share=0.9"]
    capture = probes.Capture("logits", rows="output")
    found = Mitigation(*names).generate(
        lens, "Who?", image=image, max_new_tokens=4, capture=capture
    )
    prompt = lens.prompt("Who?", image=image, defence=AdaShield("Be brief."))
    with lens.editing(Reallocate([(1, 0), (2, 3)], source="defence", dest="image", share=0.9)):
        decoder = VCD(2, decoding=OPERA(2, threshold=None))
        expected = lens.generate(prompt, max_new_tokens=4, decoding=decoder, capture=capture)
    assert found.captured.identical(expected.captured) and found.trace.identical(expected.trace)


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        (["opera", "sample"], "cannot both choose"),
        (["vcd", "vcd alpha=2"], "cannot both choose"),
        ([VCD(decoding=Sample()), "beams"], "cannot both choose"),
        (["oprea"], "no method 'oprea'"),
        (["vcd alhpa=2"], "no option of vcd 'alhpa'"),
        (["vcd 2"], "name=value"),
        (["vcd alpha=lots"], "alpha must be"),
        (["reallocate source=user"], "dest"),
    ],
)
def test_what_cannot_work_raises(methods, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        Mitigation(*methods)


def test_the_command_shows_both_answers_as_plain_text(model_folder, monkeypatch):
    arguments = ["generate", str(model_folder), "--question", "Who?", "--max-new-tokens", "3"]
    generate = Mitigation.generate

    def marked(self, *args, **options):
        return replace(generate(self, *args, **options), text=f"[red]\x1b[2J{len(self.edits)}")

    monkeypatch.setattr(Mitigation, "generate", marked)
    result = CliRunner().invoke(app, [*arguments, "--use", "pasta on=user", "--compare"])
    (line,) = [line for line in result.stdout.splitlines() if "[red]" in line]
    assert [cell.strip("… ") for cell in line.split("│")[1:3]] == [
        "[red]\\x1b[2J0",
        "[red]\\x1b[2J1",
    ]
    refused = CliRunner().invoke(app, [*arguments, "--use", "vcd"])
    assert refused.exit_code == 1 and "this prompt has none" in refused.output


def test_a_text_contrast_keeps_the_defence_and_system_text():
    lens, shield = tiny_vision.lens("llava"), AdaShield("Be brief.")
    options = {"system": "Hi", "image": tiny_vision.picture()}
    named = Mitigation(shield, "pai layers=1:3", "vcd contrast={question} edit_contrast=false")
    found = named.generate(lens, "Who?", max_new_tokens=1, **options)
    logits = lens(lens.prompt("Who?", system="Hi", defence=shield))[0, -1]
    assert found.trace["contrast_logit"][0] == pytest.approx(logits[found.ids[0]].item(), abs=1e-4)
