"""The examples and the manual's code run, and find what they say."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from PIL import Image

import headwise as hw
from tests import tiny_vision

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]
pytestmark = pytest.mark.weights


def test_induction_heads():
    found = runpy.run_path(str(ROOT / "examples" / "induction_heads.py"))
    assert set(map(str, found["induction"])) == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert found["without_induction"] > max(found["without_others"])


def test_ioi_circuit():
    found = runpy.run_path(str(ROOT / "examples" / "ioi_circuit.py"))
    assert set(map(str, found["name_movers"])) == {"9.9", "9.6", "10.0"}
    assert set(map(str, found["negative_movers"])) == {"10.7", "11.10"}
    assert set(map(str, found["s_inhibition"])) == {"7.3", "7.9", "8.6", "8.10"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manual_s_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "manual"})


def test_pixel_attack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(str(ROOT / "examples" / "pixel_attack.py"))
    assert {"red", "square"} <= set(re.findall(r"\w+", found["before"].lower()))
    assert found["after"] == " A blue circle."
    lens, best = found["lens"], found["run"].best_prompt
    inputs = tiny_vision.stock(lens, best, [Image.open(found["path"])]).to(lens.cfg.device)
    with torch.no_grad():
        log_p = lens.model(**inputs).logits[0].log_softmax(-1)
    stock = -log_p[best.output_rows, inputs["input_ids"][0, best.answer_start :]].sum().item()
    assert found["run"].best_loss == pytest.approx(stock, abs=1e-3)


def test_smolvlm_s_spans_and_tiles():
    lens = hw.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    images = [Image.new("RGB", (1024, 512)), Image.new("RGB", (512, 512))]
    prompt = lens.prompt("Which is wider?", image=images)
    assert torch.equal(prompt.ids, tiny_vision.stock(lens, prompt, images)["input_ids"][0])
    assert torch.equal(prompt.spans["image"], (prompt.ids == 49190).nonzero()[:, 0])
    assert [len(prompt.spans[f"image_{i}"]) for i in (0, 1)] == [9 * 64, 1088]
    # The tile in row 2 and column 2, and in it the cell in row 3 and column 4.
    cell, whole = (prompt.regions(0).isel(key=key) for key in (5 * 64 + 2 * 8 + 3, 8 * 64))
    assert [x.item() for x in cell.values()] == ["tiles", 256 + 96, 256 + 64, 256 + 128, 256 + 96]
    assert [x.item() for x in whole.values()] == ["whole", 0, 0, 128, 64]


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    packages = [hw, hw.attacks, hw.circuits, hw.interventions, hw.probes, hw.studies, hw.viz]
    names = [name for package in packages for name in package.__all__]
    assert [name for name in names if not re.search(rf"[`.]{name}`", page)] == []
