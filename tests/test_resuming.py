"""Saved work goes on only under the model and the code that it was begun with."""

import errno
import os
import shutil
import subprocess
import sys
import time
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM

import pytest
import torch
import xarray as xr
from filelock import FileLock
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, interventions, probes, studies
from headwise.cli import app
from tests import tiny, tiny_vision
from tests.attacks.test_checks import with_adapters

ADV = probes.TargetLoss()


def attack(lens, out, loss=ADV, **options):
    options = {"steps": 2, "width": 4, "progress": False} | options
    return attacks.gcg(lens, tiny.prompt(lens), loss, checkpoint=out, **options)


def study(lens, out):
    return studies.run("convergence", lens, out, limit=1, steps=1, width=4, lam=0, progress=False)


def answers(lens, out, conditions=("beams",)):
    (data := out.with_suffix(".csv")).write_text("question,target\nWho?,cat\n")
    options = {"conditions": conditions, "max_new_tokens": 6, "progress": False}
    return studies.run("hallucination", lens, out, data=data, **options)


def times(x, positions, by):
    return by * x


CHANGES = {
    "weights_digest": lambda lens, _: lens.cfg.blocks[2].out.weight.data[5, 9].add_(1e-6),
    "config.rope_parameters": lambda lens, _: setattr(
        lens.model.config, "rope_parameters", lens.model.config.rope_parameters | {"factor": 4.0}
    ),
    "stop_tokens": lambda lens, _: setattr(lens.model.generation_config, "eos_token_id", [1, 7]),
    "adapters": lambda _, wrapped: wrapped.set_adapter("other"),
    "adapters was": lambda _, wrapped: wrapped.base_model.disable_adapter_layers(),
    "no longer comes out": lambda lens, _: lens.cfg.blocks[1].mlp.register_forward_hook(
        lambda _, __, x: 0.9 * x
    ),
}


@pytest.mark.parametrize("work", [attack, study, answers])
@pytest.mark.parametrize("cause", CHANGES)
def test_another_model_is_refused(lens, tmp_path, work, cause):
    wrapped = with_adapters(lens)
    work(lens, tmp_path / "out")
    work(lens, tmp_path / "out")
    CHANGES[cause](lens, wrapped)
    with pytest.raises(hw.HeadwiseError, match=cause):
        work(lens, tmp_path / "out")


@pytest.mark.parametrize("work", [attack, study, answers])
@pytest.mark.parametrize("form", ["closure", "partial", "late"])
def test_a_function_is_known_by_its_results(lens, tmp_path, work, form):
    def edited(by):
        fn = partial(times, by=by) if form == "partial" else lambda x, positions: by * x
        return lens.edited(interventions.Apply((1, 2), fn, steps=3 if form == "late" else None))

    work(edited(0), tmp_path / "out")
    work(edited(0), tmp_path / "out")
    with pytest.raises(hw.HeadwiseError, match="no longer comes out"):
        work(edited(5), tmp_path / "out")


def test_so_is_a_condition_and_nothing_is_generated_again(lens, tmp_path, monkeypatch):
    def condition(by):
        return ["beams", interventions.Apply((1, 2), partial(times, by=by), steps=3)]

    answers(lens, tmp_path / "out", condition(0))
    monkeypatch.setattr("headwise.core.lens.generate", None)
    assert not answers(lens, tmp_path / "out", condition(0)).failed
    with pytest.raises(hw.HeadwiseError, match=r"with Apply.* was"):
        answers(lens, tmp_path / "out", condition(5))


@pytest.mark.parametrize("scale", [1, 1e-6])
def test_a_loss_that_holds_another_long_tensor_is_refused(lens, tmp_path, scale):
    def loss(seed):
        direction = scale * torch.randn(384, generator=torch.Generator().manual_seed(seed))
        return probes.LogitLoss(lambda logits: (logits @ direction).sum(1))

    attack(lens, tmp_path, loss(0))
    assert attack(lens, tmp_path, loss(0), steps=3).steps == 3
    with pytest.raises(hw.HeadwiseError, match="the loss was"):
        attack(lens, tmp_path, loss(1), steps=4)


def test_another_filter_is_refused_and_a_timing_is_no_evidence(lens, tmp_path):
    def resume(letters):
        record = lambda lens, prompt: {"time": time.perf_counter_ns() % 10**6}  # noqa: E731
        return attack(
            lens,
            tmp_path,
            width=32,
            accept=lambda text: not set(text) & set(letters),
            record=record,
        )

    resume("aeiou")
    resume("aeiou")
    with pytest.raises(hw.HeadwiseError, match="`accept` now judges"):
        resume("")


def test_a_dated_template_resumes_on_the_next_day(tmp_path, monkeypatch):
    lens = tiny.lens(template="{{ strftime_now('%d %B') }}" + tiny.CHAT)
    unbroken = attack(lens, None, steps=3)
    attack(lens, tmp_path)

    class Later(datetime):
        @classmethod
        def now(cls):
            return datetime.now() + timedelta(45)

        today = now

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Later)
    monkeypatch.setattr("headwise.core.prompting.builder.date", Later)
    assert tiny.prompt(lens).text != unbroken.start[0].text
    resumed = attack(lens, tmp_path, steps=3)
    assert resumed.start == unbroken.start
    xr.testing.assert_identical(resumed.history, unbroken.history)
    with pytest.raises(hw.HeadwiseError, match="other settings: prompts"):
        attacks.gcg(lens, tiny.prompt(lens, "Who?"), ADV, width=4, checkpoint=tmp_path)


def test_a_format_1_study_does_not_resume_and_is_left_alone(lens, tmp_path):
    out = shutil.copytree(Path(__file__).parent / "studies/format_1/heads", tmp_path / "old")
    before = contents(out)
    with pytest.raises(hw.HeadwiseError, match="earlier release"):
        studies.run("heads", lens, out)
    assert contents(out) == before


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def align(model, out):
    options = ["--question", "Who?", "--target", "Paris", "--steps", "12", "--width", "8"]
    return ["align", str(model), *options, "--controls", "2", "--out", str(out)]


@pytest.fixture(scope="module")
def aligned(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("aligned")
    assert CliRunner().invoke(app, align(model_folder, out)).exit_code == 0
    return out


def assert_resumes(model_folder, out, aligned):
    saved = {path: path.stat().st_mtime_ns for path in out.glob("checkpoints/*/step-*")}
    result = CliRunner().invoke(app, align(model_folder, out))
    assert result.exit_code == 0, result.output
    assert 0 < len(saved) < 26 and saved == {path: path.stat().st_mtime_ns for path in saved}
    for part in (".", "targeting"):
        ours, theirs = hw.load_run(out / part), hw.load_run(aligned / part)
        assert (ours.changes, ours.answers, ours.interrupted) == (
            theirs.changes,
            theirs.answers,
            False,
        )
        for group in ("history", "details", "controls"):
            xr.testing.assert_allclose(getattr(ours, group), getattr(theirs, group), atol=1e-4)


@pytest.mark.parametrize(("signal", "during"), [(SIGKILL, "gcg"), (SIGTERM, "targeting")])
def test_a_killed_align_resumes_and_a_second_is_refused(
    model_folder, tmp_path, aligned, signal, during
):
    code = "from headwise.cli import app; app()"
    with subprocess.Popen([sys.executable, "-c", code, *align(model_folder, tmp_path)]) as process:
        while not (tmp_path / "checkpoints" / during / "step-00002.safetensors").exists():
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(SIGSTOP)
        second = CliRunner().invoke(app, align("no model is loaded", tmp_path))
        process.send_signal(signal)
        process.send_signal(SIGCONT)
    assert second.exit_code == 1 and "Another process" in second.output
    assert_resumes(model_folder, tmp_path, aligned)


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
@pytest.mark.parametrize("after", [9, 45])
def test_align_resumes_after_a_full_disk_or_ctrl_c(
    model_folder, tmp_path, aligned, monkeypatch, failure, after
):
    calls = []

    def failing(_):
        calls.append(None)
        if len(calls) == after or (len(calls) > after and isinstance(failure, OSError)):
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", failing)
        assert CliRunner().invoke(app, align(model_folder, tmp_path)).exit_code in (1, 130)
    assert_resumes(model_folder, tmp_path, aligned)


def test_every_kind_of_folder_has_the_lock(lens, prompt, recorded, tmp_path):
    for work in (
        recorded[0].save,
        partial(attack, lens),
        partial(study, lens),
        partial(studies.ablate, lens, [prompt]),
    ):
        with FileLock(tmp_path / ".lock"), pytest.raises(hw.HeadwiseError, match="Another process"):
            work(tmp_path)


@pytest.mark.parametrize("kind", ["run", "study"])
def test_a_report_is_replaced_whole_and_inside_its_folder(
    lens, aligned, tmp_path, monkeypatch, kind
):
    out, outside = tmp_path / "out", tmp_path / "outside"
    shutil.copytree(aligned, out) if kind == "run" else study(lens, out)
    before = contents(out)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: open("/no/such/disk"))  # noqa: PTH123, SIM115
        assert CliRunner().invoke(app, ["report", str(out)]).exit_code == 1
    assert contents(out) == before
    outside.mkdir()
    (outside / "mine").write_text("mine")
    (out / "report.html").unlink()
    (out / "report.html").symlink_to(outside / "mine")
    assert CliRunner().invoke(app, ["report", str(out)]).exit_code == 0
    assert not (out / "report.html").is_symlink()
    if kind == "study":
        shutil.rmtree(out / "figures")
        (out / "figures").symlink_to(outside)
        assert (
            "leads out" in CliRunner().invoke(app, ["report", str(out), "--figures", "png"]).output
        )
    assert contents(outside) == {outside / "mine": b"mine"}


def test_a_folder_gives_away_no_local_path(tmp_path, aligned, model_folder):
    (home := tmp_path / "My secret home").mkdir()
    lens = tiny_vision.lens("llava")
    lens.model.save_pretrained(home / "model")
    lens.processor.save_pretrained(home / "model")
    tiny_vision.picture().save(home / "a.png")
    (home / "broken.png").write_text("no picture")
    (home / "shield.txt").write_text("Be brief.")
    rows = [f"Who?,cat,{home / name}" for name in ("a.png", "broken.png")]
    (home / "a.csv").write_text("\n".join(["question,target,image", *rows]))
    conditions = [f"adashield 'path={home / 'shield.txt'}'"]
    results = studies.run(
        "hallucination",
        home / "model",
        home / "out",
        data=home / "a.csv",
        conditions=conditions,
        max_new_tokens=2,
    )
    assert list(results.failed) == ["00001 (a.csv, line 3)"] and "broken.png" in str(results.failed)
    for folder, secret in ((home / "out", "secret"), (aligned, str(model_folder.parent))):
        assert [path for path, data in contents(folder).items() if secret.encode() in data] == []
