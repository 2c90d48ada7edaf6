"""Runs `on_devices.py` in a process of its own: on simulated devices, and on any real ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments, devices):
    environment = os.environ | {"TEST_DEVICES": devices, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    return done.stdout


@pytest.mark.parametrize("devices", ["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def test_devices_give_the_cpu_s_results(devices):
    said = run("-m", "pytest", "-q", "--tb=short", "tests/devices/on_devices.py", devices=devices)
    assert " passed" in said


def test_the_gpu_check_rehearses(tmp_path):
    run(
        "benchmarks/gpu_check.py", "--rehearse", "--out", tmp_path / "out.json", devices="simulated"
    )
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert "1 passed" in results.pop("device tests")["passed"]
    assert len(results) == 11 and all(result["seconds"] > 0 for result in results.values())


def test_memory_can_be_counted_in_half_precision_and_4_bits():
    options = ["--tiny", "--bits", "4", "--only", "pixels|estimates"]
    assert run("benchmarks/count_memory.py", *options, devices="simulated").count("GB") == 6
