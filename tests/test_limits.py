"""Input past a limit is refused before it costs anything, and nothing foreign runs."""

import json
import pickle
import shutil
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import psutil
import pytest

import headwise as hw
from headwise import probes
from headwise.core.passes import memory

UNDER_A_CAP = """
import resource, sys, psutil
import headwise as hw
from headwise import probes, studies
from tests import tiny
lens = tiny.lens(max_position_embeddings=20_000)
long = lens.prompt("cat " * 4000)
cap = psutil.Process().memory_info().vms + 600_000_000
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for call in (
    lambda: probes.capture(lens, long),
    lambda: lens.run_with_cache(long),
    lambda: lens.prompt("cat " * 20_000_000),
    lambda: lens.generate("cat", max_new_tokens=10**9),
    lambda: studies.read_prompts(sys.argv[1] + "/huge.csv"),
    lambda: lens.prompt("cat", image=sys.argv[1] + "/huge.png"),
):
    try:
        call()
    except hw.HeadwiseError as error:
        print(error)
print(probes.capture(lens, long, heads="1.1", rows=-1)["pattern"].sum().round(3).item())
"""


@pytest.mark.skipif(not psutil.LINUX, reason="caps are read on Linux")
def test_what_is_too_large_is_refused_under_a_cap_on_memory(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(4_000_000_000)
    header = b"IHDR" + struct.pack(">IIBBBBB", 12_000, 12_000, 8, 2, 0, 0, 0)
    chunks = [
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c))
        for c in (header, b"IDAT")
    ]
    (tmp_path / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))
    command = [sys.executable, "-c", UNDER_A_CAP, str(tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1])
    causes = [
        "would store",
        "would store",
        "context holds",
        "context holds",
        "100 MB",
        "pixels",
        "1.0",
    ]
    assert done.returncode == 0, done.stderr
    for cause, line in zip(causes, done.stdout.splitlines(), strict=True):
        assert cause in line


@pytest.mark.skipif(not psutil.LINUX, reason="caps are read on Linux")
@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/memory.limit_in_bytes")],
)
def test_a_container_s_cap_counts(lens, prompt, tmp_path, monkeypatch, line, file):
    (tmp_path / "cgroup").write_text(f"9:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir()
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    (tmp_path / file).write_text("max\n")
    assert probes.capture(lens, prompt)["pattern"].notnull().all()
    (tmp_path / file).write_text("1000000\n")
    with pytest.raises(hw.HeadwiseError, match="would store"):
        probes.capture(lens, prompt)


@pytest.mark.parametrize("model_type", ["llama", "home-made"])
def test_a_model_s_own_code_does_not_run(model_folder, tmp_path, model_type):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    (folder / "mine.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))
    if model_type == "llama":
        assert type(hw.load(folder).model).__name__ == "LlamaForCausalLM"
    else:
        with pytest.raises(hw.HeadwiseError, match="custom code"):
            hw.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["run.json", "results.nc", "offsets.safetensors"])
def test_a_pickle_in_a_run_folder_does_not_run(recorded, tmp_path, name):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = recorded[1].save(tmp_path / "run")
    (folder / name).write_bytes(pickle.dumps(Planted()))
    with pytest.raises(hw.HeadwiseError, match=f"{name} is missing or damaged"):
        hw.load_run(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("module", "extra"), [("ray", "ray"), ("nnsight", "nnsight")])
def test_a_missing_extra_names_its_command(
    lens, model_folder, tmp_path, monkeypatch, module, extra
):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(hw.HeadwiseError, match=rf'pip install "\.\[{extra}\]"'):
        hw.studies.run(
            "heads", model_folder, tmp_path, ray="local"
        ) if extra == "ray" else lens.nnsight()
