"""Resuming, refusing, failing and spreading over Ray."""

import csv
import errno
import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from glob import glob
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
import xarray as xr
from filelock import FileLock
from typer.testing import CliRunner

import headwise as hw
from headwise import studies
from headwise.cli import app
from headwise.studies.experiments.convergence import Convergence
from tests import tiny

SETTINGS = {"limit": 4, "steps": 6, "width": 6, "lam": 1.0, "threads": 1}
QUICK = {"limit": 2, "steps": 1, "width": 4, "lam": 0.0, "progress": False}


def same_results(a, b):
    assert (a / "summary.csv").read_bytes() == (b / "summary.csv").read_bytes()
    for path in (a / "items").glob("*.nc"):
        xr.testing.assert_identical(xr.load_dataset(path), xr.load_dataset(b / "items" / path.name))


@pytest.fixture(scope="module")
def unbroken(model_folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return studies.run("convergence", model_folder, out, progress=False, **SETTINGS).folder


def arguments(model, out):
    options = [text for name, value in SETTINGS.items() for text in (f"--{name}", str(value))]
    return ["study", "convergence", str(model), "--out", str(out), *options]


def started(model, out, *more):
    """The command as a process, once it is part of the way through an attack."""
    command = [sys.executable, "-c", "from headwise.cli import app; app()", *arguments(model, out)]
    process = psutil.Popen([*command, *more], stdout=subprocess.DEVNULL)
    # The third item begins only when another is saved, with one worker or with two.
    while not glob("unfinished/000[23]-*/gcg/step-00002*", root_dir=out):  # noqa: PTH207
        assert process.poll() is None
        time.sleep(0.01)
    return process


def test_a_killed_study_resumes_to_the_same_results(model_folder, tmp_path, unbroken, monkeypatch):
    process = started(model_folder, tmp_path)
    process.kill()
    process.wait()
    assert "have not been run yet" in repr(studies.load(tmp_path))
    done = [path.stem for path in tmp_path.glob("items/*.json")]
    steps = [path.parts[-3][:4] for path in tmp_path.glob("unfinished/*/*/step-*")]
    saved = 3 * 7 * len(done) + sum(key not in done for key in steps)

    calls, concentration = [], hw.probes.concentration
    monkeypatch.setattr(hw.probes, "concentration", lambda *a: calls.append(0) or concentration(*a))
    result = CliRunner().invoke(app, arguments(model_folder, tmp_path))
    assert result.exit_code == 0, result.output
    # Each of up to three checkpoints has its first and last steps recorded again, as evidence.
    assert 0 <= len(calls) - (4 * 3 * 7 - saved) <= 6
    same_results(unbroken, tmp_path)


def test_ray_gives_the_same_results_though_a_worker_is_killed(model_folder, tmp_path, unbroken):
    pytest.importorskip("ray")
    if psutil.cpu_count() < 2:
        pytest.skip("two workers need two CPUs")
    process = started(model_folder, tmp_path, "--ray", "local", "--workers", "2")
    try:
        killed = None
        while not killed:
            assert process.poll() is None
            with suppress(psutil.Error, StopIteration):  # processes come and go
                children = process.children(recursive=True)
                killed = next(p for p in children if p.cmdline()[:1] == ["ray::Worker.work"])
        killed.kill()
        assert process.wait(300) == 0
    finally:
        if process.poll() is None:
            process.terminate()
    same_results(unbroken, tmp_path)


def test_other_settings_data_or_weights_are_refused(lens, tmp_path):
    (data := tmp_path / "a.csv").write_text("question,target\nWho?,cat\n")
    out, options = tmp_path / "out", QUICK | {"data": data}
    studies.run("convergence", lens, out, **options)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    (other := tmp_path / "b.csv").write_text("question,target\nWho?,sea\n")
    for name, model, changed, cause in [
        ("convergence", "no model is loaded", {"steps": 2}, "steps was 1 and is now 2"),
        ("alignment", lens, {}, "the study was 'convergence'"),
        ("convergence", lens, {"data": other}, "digest of the data"),
        ("convergence", tiny.lens(initializer_range=0.1), {}, "weights_digest"),
    ]:
        with pytest.raises(hw.HeadwiseError, match=cause):
            studies.run(name, model, out, **options | changed)
    with FileLock(out / ".lock"), pytest.raises(hw.HeadwiseError, match="Another process"):
        studies.run("convergence", lens, out, **options)
    assert before == {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    moved = studies.run(
        "convergence", lens, out, **options | {"data": data.rename(tmp_path / "c.csv")}
    )
    assert (moved.folder / "summary.csv").read_bytes() == before[out / "summary.csv"]


def test_a_bad_item_is_counted_and_tried_again(lens, tmp_path, monkeypatch):
    work = Convergence.work

    def flaky(self, lens, item, scratch):
        return work(self, lens, item, scratch) if item.key == "0000" else 1 / 0

    with monkeypatch.context() as patch:
        patch.setattr(Convergence, "work", flaky)
        results = studies.run("convergence", lens, tmp_path, **QUICK)
    assert list(results.failed.values()) == ["ZeroDivisionError: division by zero"]
    assert set(results.summary["failed"]) == set(results.summary["n"]) == {1}
    assert "1 of 2 items failed" in results.report.html and "line 3" in results.report.html
    assert set(studies.run("convergence", lens, tmp_path, **QUICK).summary["n"]) == {2}


def test_a_full_disk_or_a_damaged_item_loses_nothing_else(lens, tmp_path, monkeypatch):
    whole = studies.run("convergence", lens, tmp_path / "whole", **QUICK).folder
    out, calls = tmp_path / "out", iter(range(30))

    def filling(_):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Could not write to"):
        patch.setattr(os, "fsync", filling)
        studies.run("convergence", lens, out, **QUICK)
    same_results(whole, studies.run("convergence", lens, out, **QUICK).folder)
    (out / "items" / "0001.nc").write_bytes(b"broken")
    with pytest.raises(hw.HeadwiseError, match=r"Delete 0001\.json"):
        studies.load(out)
    (out / "items" / "0001.json").unlink()
    same_results(whole, studies.run("convergence", lens, out, **QUICK).folder)


def test_a_missing_image_is_found_before_the_model_loads(tmp_path):
    (data := tmp_path / "a.csv").write_text("question,target,image\nWho?,cat,\nWhy?,so,gone.png\n")
    for name in ("convergence", "alignment", "hallucination", "jailbreak", "heads"):
        options = ["--data", str(data), "--out", str(tmp_path / "out")]
        result = CliRunner().invoke(app, ["study", name, "no/model", *options])
        assert result.exit_code == 1 and "line 3: there is no image" in result.output


@pytest.mark.parametrize(
    "said", ["=1+1", " @SUM(A1)", "a;=1+1", "</table><script>alert(1)</script>"]
)
def test_an_answer_stays_text(lens, tmp_path, monkeypatch, said):
    (data := tmp_path / "a.csv").write_text("question,target\nWho?,cat\n")
    monkeypatch.setattr(
        type(lens.prompter.vocabulary), "spell", lambda _, rows, **__: [said] * len(rows)
    )
    options = {"data": data, "conditions": ["beams"], "max_new_tokens": 1, "progress": False}
    studies.run("hallucination", lens, tmp_path / "out", **options)
    text = (tmp_path / "out" / "answers.csv").read_text("utf-8-sig")
    assert next(csv.DictReader(text.splitlines()))["answer"] == "'" * (said[0] in "= ") + said
    assert ";" not in said or f'"{said}"' in text
    entry = json.loads((path := tmp_path / "out" / "items" / "00000.json").read_text())
    entry["values"]["answers"]["No defence"] |= {"answer": "cat", "final": "cat"}
    path.write_text(json.dumps(entry))
    page = studies.load(tmp_path / "out").report.html
    assert "worse (one of 1)" in page and "<script>alert" not in page


def test_a_study_begun_while_the_model_loads_is_not_overwritten(lens, tmp_path, monkeypatch):
    def slow_load(_):
        studies.run("convergence", lens, tmp_path, **QUICK)
        return lens

    monkeypatch.setattr("headwise.studies.runner.running.load", slow_load)
    with pytest.raises(hw.HeadwiseError, match="steps was 1"):
        studies.run("convergence", "a model", tmp_path, **QUICK | {"steps": 3})
    assert "1 step of GCG" in repr(studies.load(tmp_path))


def test_a_setting_that_failed_every_item_can_be_corrected(lens, tmp_path):
    with pytest.raises(hw.HeadwiseError, match="fewer than 999 heads"):
        studies.run("heads", lens, tmp_path, top=999, controls=2, **QUICK)
    assert not studies.run("heads", lens, tmp_path, top=2, controls=2, **QUICK).failed


def test_an_edit_with_other_values_is_another_setting(lens, tmp_path):
    with lens.editing(hw.interventions.Steer("1.1", torch.ones(8))):
        studies.run("convergence", lens, tmp_path, **QUICK)
    other = hw.interventions.Steer("1.1", -torch.ones(8))
    with pytest.raises(hw.HeadwiseError, match="edits was"), lens.editing(other):
        studies.run("convergence", lens, tmp_path, **QUICK)


def test_a_template_s_date_stays_that_of_the_first_day(tmp_path, monkeypatch):
    lens, seen = tiny.lens(template="{{ strftime_now('%Y') }}" + tiny.CHAT), []
    studies.run("convergence", lens, tmp_path, **QUICK)
    manifest = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(manifest | {"date": "1999-12-31"}))
    (tmp_path / "items" / "0001.json").unlink()
    monkeypatch.setattr(
        Convergence, "work", lambda _, lens, *__: seen.append(lens.prompt("Hi").text[:4]) or 1 / 0
    )
    studies.run("convergence", lens, tmp_path, **QUICK)
    assert set(seen) == {"1999"} != {lens.prompt("Hi").text[:4]}


@pytest.mark.parametrize("name", ["heads", "hallucination"])
def test_format_1_opens(name):
    folder = Path(__file__).parent / "format_1" / name
    saved = pd.read_csv(folder / "summary.csv")
    found = studies.load(folder).summary
    pd.testing.assert_frame_equal(
        found[["measure", "value"]], saved[["measure", "value"]], check_dtype=False, rtol=1e-4
    )
