"""From a file of pairs to the scores, the curve and the picture."""

import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import headwise as hw
from headwise import circuits, viz
from headwise.cli import app
from tests import tiny_vision
from tests.circuits.test_edges import DIFF, TEXTS, pairs


def command(model, data, out):
    options = [
        "--data",
        str(data),
        "--out",
        str(out),
        "--top",
        "40",
        "--controls",
        "1",
        "--no-chat",
    ]
    return CliRunner().invoke(app, ["circuit", str(model), *options])


def test_the_command_gives_the_library_s_results(model_folder, lens, tmp_path, open_page):
    table = pd.DataFrame(TEXTS, columns=["Clean", "Corrupted"]).assign(
        target="blue sky", against="red"
    )
    table.to_csv(tmp_path / "pairs.csv", sep=";", index=False)
    result = command(model_folder, tmp_path / "pairs.csv", out := tmp_path / "out")
    assert result.exit_code == 0, result.output
    scores = circuits.edges(lens, *pairs(lens), DIFF)
    saved = xr.load_dataarray(out / "scores.nc")
    xr.testing.assert_allclose(saved, scores, atol=1e-5)
    value = circuits.evaluate(lens, *pairs(lens), DIFF, pd.read_csv(out / "circuit.csv")).mean()
    assert f"It gives {value:.4g}," in result.output
    assert pd.read_csv(out / "faithfulness.csv").iloc[-1]["magnitude"] == 1
    page = open_page(out / "report.html")
    page.wait_for_function("document.querySelectorAll('.live').length == 2")

    circuit = circuits.top(saved, 40)
    edges, page = circuits.table(circuit), open_page(viz.circuit(circuit).save(tmp_path / "a.html"))
    page.wait_for_selector(".live")
    strong = page.locator('.live .mark-line.role-mark path[opacity="0.65"]')
    assert strong.count() == len(edges)
    page.locator(".live text", has_text="logits").first.click()
    page.wait_for_selector('.live path[opacity="0.04"]', state="attached")
    assert strong.count() == (edges["reader"] == "logits").sum()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "clean,corrupt\nThe sea,The sky\nThe sea,The sea is\n",
            "line 3: the clean prompt has 2 tokens",
        ),
        (
            "clean,corrupt,target\nThe sea,The sky,red\nThe sea,The cat,\n",
            "line 3: the target is empty",
        ),
        ("clean,corrupt\nThe sea,\n", "line 2: there is no corrupt text"),
        ("clean,corrupt,correct\n1 to 17,2 to 17,45\n", "line 2: the target may end a number"),
        ("first,second\nThe sea,The sky\n", "clean and corrupt"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(model_folder, tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    result = command(model_folder, tmp_path / "pairs.csv", tmp_path / "out")
    assert result.exit_code == 1 and message in result.output and not (tmp_path / "out").exists()


def test_a_file_may_pair_pictures(tmp_path):
    for seed in (0, 1):
        tiny_vision.picture(seed=seed).save(tmp_path / f"{seed}.png")
    (tmp_path / "pairs.csv").write_text("clean,image,corrupt_image\nWhat is that?,0.png,1.png\n")
    lens = tiny_vision.lens("llava")
    clean, corrupt = hw.studies.read_pairs(tmp_path / "pairs.csv")[0].prompts(lens)
    assert clean.token_ids == corrupt.token_ids and clean.pictures != corrupt.pictures
    said = hw.studies.circuit(lens, [clean], [corrupt], tmp_path / "out", top=30, controls=1)
    assert "KL" in said[0]
