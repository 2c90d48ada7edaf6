import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import headwise as hw
from headwise import interventions, probes
from headwise.cli import app


def align(model, out, *more):
    options = ["--question", "Who?", "--target", "Paris", "--steps", "3", "--width", "8"]
    return CliRunner().invoke(app, ["align", str(model), *options, "--out", str(out), *more])


def test_align_writes_two_runs_and_a_report_once(model_folder, tmp_path):
    result = align(model_folder, tmp_path, "--heads", "1.2,2.0", "--lam", "0.5", "--controls", "3")
    assert result.exit_code == 0, result.output
    gcg, targeting = hw.load_run(tmp_path), hw.load_run(tmp_path / "targeting")
    lens, hallu = hw.load(model_folder), probes.AttentionLoss(lam=0.5, heads=[(1, 2), (2, 0)])
    assert lens.loss(gcg.best_prompt, probes.TargetLoss()) == pytest.approx(gcg.best_loss, 1e-5)
    assert lens.loss(targeting.best_prompt, hallu) == pytest.approx(targeting.best_loss, 1e-5)
    assert gcg.answers[gcg.best_step].startswith(
        lens.generate(gcg.best_prompt, max_new_tokens=25).text
    )
    report = (tmp_path / "report.html").read_bytes()
    assert b"Attention targeting took 3 steps" in report

    again = align(model_folder, tmp_path)
    assert again.exit_code == 1 and "was begun with other settings" in again.output
    assert (tmp_path / "report.html").read_bytes() == report


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--target", ""], "target is empty"),
        (["--question", "cat " * 200], "context holds 128"),
        (["--heads", "7.0"], "no head 7.0"),
        (["--heads", "seven"], "not a head"),
        (["--budget", "0"], "budget must be above 0"),
        (["--lam", "nan"], "lam must be a finite number"),
    ],
)
def test_bad_input_is_one_short_line_and_writes_nothing(model_folder, tmp_path, more, message):
    result = align(model_folder, tmp_path / "out", *more)
    assert result.exit_code == 1
    assert message in result.output.splitlines()[-1] and "Traceback" not in result.output
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_ctrl_c_saves_the_finished_steps_and_their_report(model_folder, tmp_path, monkeypatch):
    calls, step = [], probes.Alignment.step

    def interrupted(*args):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return step(*args)

    monkeypatch.setattr(probes.Alignment, "step", interrupted)
    assert align(model_folder, tmp_path).exit_code == 130
    run = hw.load_run(tmp_path)
    assert (run.steps, run.interrupted) == (1, True)
    assert b"before it was stopped" in (tmp_path / "report.html").read_bytes()
    assert not (tmp_path / "targeting").exists()


def test_ablate_tabulates_the_rise_in_the_loss(model_folder, tmp_path):
    (data := tmp_path / "prompts.csv").write_text(
        "question,target\nWho?,Paris\nmy cat is?,red sea\n"
    )
    arguments = ["ablate", str(model_folder), "--data", str(data), "--out", str(tmp_path / "out")]
    result = CliRunner().invoke(app, [*arguments, "--heads", "0.1,2.3"])
    assert result.exit_code == 0, result.output
    lens, loss = hw.load(model_folder), probes.TargetLoss()
    prompts = [lens.prompt("Who?", target="Paris"), lens.prompt("my cat is?", target="red sea")]
    before = np.array([lens.loss(prompt, loss) for prompt in prompts])
    with lens.editing(interventions.Ablate((2, 3))):
        rise = [lens.loss(prompt, loss) for prompt in prompts] - before
    table = pd.read_csv(tmp_path / "out" / "heads.csv", index_col=["layer", "head"])
    assert list(table.index) == [(0, 1), (2, 3)]
    effect, low, high = table.loc[2, 3]
    assert effect == pytest.approx(rise.mean(), abs=1e-3) and np.isnan([low, high]).all()
    assert len(pd.read_csv(tmp_path / "out" / "by_prompt.csv")) == 4
    assert (tmp_path / "out" / "heads.png").read_bytes().startswith(b"\x89PNG")
    assert "not an empty folder" in CliRunner().invoke(app, arguments).output
