import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import headwise as hw
from headwise import attacks, probes
from tests import tiny


def assert_same(loaded, run):
    for name in ("history", "details", "controls"):
        assert getattr(loaded, name).identical(getattr(run, name)), name
    for name in ("id", "attack", "settings", "provenance", "start", "changes", "answers"):
        assert getattr(loaded, name) == getattr(run, name), name


@pytest.mark.parametrize("index", [0, 1])
def test_a_saved_run_loads_whole(recorded, index, tmp_path):
    run = replace(recorded[index], answers={0: "null \x00 and é"})
    assert_same(hw.load_run(run.save(tmp_path / "new" / "run")), run)
    assert {"torch", "transformers", "headwise"} <= set(run.provenance["versions"])


def test_unequal_prompts_and_a_starting_offset_survive(lens, tmp_path):
    loss = probes.TargetLoss()
    prompts = [tiny.prompt(lens), tiny.prompt(lens, "Who?", target="Paris", system="Be brief.")]
    moved = attacks.perturb(lens, prompts, loss, steps=1, progress=False)
    starts = [moved.prompt_at(1, 0), moved.prompt_at(1, 1)]
    run = attacks.gcg(lens, starts, loss, steps=1, width=4, record=probes.concentration)
    assert_same(hw.load_run(run.save(tmp_path)), run)


def test_a_loaded_prompt_gives_the_saved_loss(lens, recorded, tmp_path):
    run = hw.load_run(recorded[1].save(tmp_path))
    assert lens.loss(run.best_prompt, probes.AttentionLoss()) == pytest.approx(run.best_loss, 1e-5)


def test_format_1_opens():
    run = hw.load_run(Path(__file__).parent / "format_1")
    assert (run.attack, run.steps, run.prompt_at(0).suffix) == ("gcg", 2, " ! ! ! ! !")
    assert run.prompt_at(0).offsets[0].values.shape == (5, 32)
    assert run.details["pattern"].sum("key").values == pytest.approx(1, abs=1e-5)
    assert run.controls.sizes["control"] == 2
    shares = run.history["head_share"].sum(("layer", "head"))
    assert shares.values == pytest.approx(run.history["cosine"].values, abs=1e-5)


def test_format_1_opens_with_its_pictures():
    run = hw.load_run(Path(__file__).parent / "format_1_pixels")
    before, after = (np.array(run.prompt_at(step).pictures[0].image, int) for step in (0, 1))
    assert before.shape == (44, 70, 3)
    assert abs(after - before).max() == 255 * run.history["linf"][1] == 2
    assert run.best_prompt.regions().sizes["key"] == len(run.best_prompt.spans["image"]) == 16


def test_another_run_or_other_files_are_never_overwritten(recorded, tmp_path):
    recorded[0].save(tmp_path / "run")
    with pytest.raises(hw.HeadwiseError, match="another run"):
        recorded[1].save(tmp_path / "run")
    assert_same(hw.load_run(tmp_path / "run"), recorded[0])
    (tmp_path / "results.nc").write_text("mine")
    for taken in (tmp_path, tmp_path / "results.nc"):
        with pytest.raises(hw.HeadwiseError, match="not an empty folder"):
            recorded[0].save(taken)
    assert (tmp_path / "results.nc").read_text() == "mine"


def test_checkpoints_replace_only_shorter_ones_and_survive_a_full_disk(
    lens, prompt, tmp_path, monkeypatch
):
    attack = attacks.gcg_steps(lens, prompt, probes.TargetLoss(), steps=3, width=4)
    runs = [attack.run() for _ in attack]
    runs[1].save(tmp_path)
    runs[2].save(tmp_path)
    with pytest.raises(hw.HeadwiseError, match="more steps"):
        runs[1].save(tmp_path)

    written = []

    def fill_up(file):
        written.append(file)
        if len(written) == 3:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fill_up)
    with pytest.raises(OSError, match="No space"):
        runs[3].save(tmp_path)
    assert_same(hw.load_run(tmp_path), runs[2])
    assert {path.name for path in tmp_path.iterdir()} - {".lock"} == {
        "run.json",
        "results.nc",
        "offsets.safetensors",
    }


@pytest.mark.parametrize("name", ["run.json", "results.nc", "offsets.safetensors"])
def test_a_damaged_file_is_named(recorded, name, tmp_path):
    path = recorded[1].save(tmp_path) / name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(hw.HeadwiseError, match=f"{name} is missing or damaged"):
        hw.load_run(tmp_path)


def test_a_newer_format_and_a_plain_folder_are_refused(recorded, tmp_path):
    manifest = recorded[0].save(tmp_path / "run") / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(hw.HeadwiseError, match="format 99"):
        hw.load_run(manifest.parent)
    shutil.rmtree(manifest.parent)
    with pytest.raises(hw.HeadwiseError, match="not a run folder"):
        hw.load_run(tmp_path)
