from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

import headwise as hw
from headwise import attacks, probes, viz
from headwise.viz.findings import findings
from tests import tiny

MARKUP = "</script><img src=x onerror=alert(1)>"
CELLS = "figure .mark-rect.role-mark path[aria-label*='; p: ']"
MAP = xr.DataArray(
    [[0.5, np.nan], [-3.25, 2.0]],
    coords={"layer": [4, 9], "head": [1, 6]},
    dims=("layer", "head"),
    name="effect",
)


def test_the_report_draws_offline_with_and_without_scripts(recorded, open_page, tmp_path):
    path = viz.report(*recorded).save(tmp_path / "report.html")
    page = open_page(path)
    page.locator("figure.live").nth(9).wait_for()
    assert page.locator(CELLS).count() == 2 * (12 + 1)
    assert f"to {recorded[0].best_loss:.2f}" in page.inner_text("#findings")
    assert open_page(path, scripts=False).locator(CELLS).count() == 2 * (12 + 1)


def test_markup_in_text_stays_text(lens, open_page, tmp_path):
    prompt = tiny.prompt(lens, MARKUP, spans={MARKUP: "img"})
    record = probes.Alignment(probes.TargetLoss(), probes.AttentionLoss(), controls=0)
    run = attacks.gcg(lens, prompt, probes.TargetLoss(), steps=0, record=record)
    page = open_page(viz.report(replace(run, answers={0: MARKUP})).save(tmp_path / "a.html"))
    page.locator("figure.live").nth(4).wait_for()
    assert page.locator("img").count() == 0
    assert MARKUP in page.inner_text("#answers")
    assert page.locator("svg text", has_text="</script>").count() == 2


def test_a_view_in_a_notebook_s_frame_shows_the_data_in_its_tooltips(open_page, tmp_path):
    view = viz.heads(MAP, p=xr.full_like(MAP, 0.5).where(MAP != 2, 0.05))
    (path := tmp_path / "cell.html").write_text(view._repr_html_(), encoding="utf-8")
    frame = open_page(path).frame_locator("iframe")
    frame.locator("figure.live").wait_for()
    frame.locator(".mark-rect.role-mark path[aria-label*='layer: 9; head: 1']").hover()
    assert frame.locator("#vg-tooltip-element").inner_text().split()[:6] == [
        "layer",
        "9",
        "head",
        "1",
        "effect",
        "−3.25",
    ]
    marks = frame.locator(".mark-symbol.role-mark path").evaluate_all(
        "all => all.map(x => x.ariaLabel)"
    )
    assert sorted((m[:17], "undefined" in m, "stands out" in m) for m in marks) == [
        ("layer: 4; head: 6", True, False),
        ("layer: 9; head: 6", False, True),
    ]


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<svg"), ("pdf", b"%PDF")]
)
def test_pictures_export_without_a_browser(recorded, suffix, start, tmp_path):
    assert viz.alignment(recorded[0]).save(tmp_path / f"a.{suffix}").read_bytes().startswith(start)


def test_what_cannot_be_drawn_says_why(lens, prompt, tmp_path):
    with pytest.raises(hw.HeadwiseError, match="recorded no alignment"):
        viz.alignment(attacks.gcg(lens, prompt, probes.TargetLoss(), steps=0))
    with pytest.raises(hw.HeadwiseError, match="'row'"):
        viz.heads(MAP.expand_dims("row"))
    with pytest.raises(hw.HeadwiseError, match=r"\.html, \.svg"):
        viz.heads(MAP).save(tmp_path / "a.jpg")


def test_findings_average_over_the_loss_s_own_heads(lens, prompt):
    hallu = probes.AttentionLoss(heads="1.1")
    record = probes.Alignment(probes.TargetLoss(), hallu, controls=0)
    run = attacks.perturb(lens, prompt, hallu, steps=3, record=record)
    own = run.history["attention_on_t"].sel(step=run.best_step, layer=1, head=1).item()
    assert f"to {own:.2%}" in " ".join(findings([run]))
