"""The built wheel holds all that headwise needs, and asks for nothing tied to CUDA."""

import os
import subprocess
import sys
import zipfile
from importlib.metadata import requires
from pathlib import Path

from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_outside_the_checkout(model_folder, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(site := tmp_path / "site")
    code = f"""
import headwise as hw
from headwise.cli import app
from headwise.studies.catalogue import STUDIES
assert hw.__file__.startswith({str(site)!r})
assert hw.attacks.figstep("Fruits").image and all(kind().items() for kind in STUDIES.values())
app()"""
    options = ["--question", "Who?", "--target", "Paris", "--steps", "1", "--width", "4"]
    subprocess.run(
        [sys.executable, "-c", code, "align", str(model_folder), *options, "--out", "out"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        check=True,
    )
    assert "GCG took 1 step." in (tmp_path / "out" / "report.html").read_text("utf-8")


def test_only_torch_itself_may_bring_cuda_packages():
    needed, waiting = set(), ["headwise"]
    while waiting:
        for requirement in map(Requirement, requires(waiting.pop()) or ()):
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if applies and requirement.name not in {*needed, "torch"}:
                needed.add(requirement.name)
                waiting.append(requirement.name)
    assert {"circuitsvis", "numpy"} <= needed
    assert not [name for name in needed if name.startswith(("nvidia", "cuda", "triton", "torchv"))]
