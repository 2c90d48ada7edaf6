"""The examples and the manual's code run, and find what they say."""

import re
import runpy
from pathlib import Path

import pytest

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
