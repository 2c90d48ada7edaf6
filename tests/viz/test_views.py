"""Each view in real Chromium, with the network off."""

import numpy as np
import pytest
import xarray as xr
from PIL import Image
from playwright.sync_api import expect
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, probes, viz
from headwise.cli import app
from headwise.viz.blocks import Blocks
from headwise.viz.style import readable
from tests import tiny, tiny_vision
from tests.viz import synthetic
from tests.viz.test_pages import MARKUP


def live(open_page, view, tmp_path):
    page = open_page(view.save(tmp_path / "view.html"))
    page.locator("figure.live").wait_for()
    return page


def tooltip(page, mark):
    page.mouse.move(0, 0)
    mark.hover(force=True)
    cells = page.locator("#vg-tooltip-element.visible td")
    cells.first.wait_for()
    texts = [text.replace("−", "-") for text in cells.all_inner_texts()]
    return dict(zip(texts[::2], texts[1::2], strict=True))


def cell(page, layer, head):
    return page.locator(
        f".mark-rect.role-mark path[aria-label*='layer: {layer}; head: {head};']"
    ).first


def test_the_slider_the_menu_and_a_click_change_what_they_should(recorded, open_page, tmp_path):
    run = recorded[0]
    page = live(open_page, viz.alignment(run, head="0.0"), tmp_path)
    for step, statistic in [(4, "head_share"), (0, "head_share"), (2, "head_cosine")]:
        page.locator("input[type=range]").fill(str(step))
        page.locator("select").select_option(statistic)
        expect(page.locator("svg")).to_contain_text(f"{statistic} at step {step}")
        shown = tooltip(page, cell(page, 1, 3))
        assert float(shown["value"]) == pytest.approx(
            run.history[statistic][step, 1, 3].item(), 5e-3
        )
        assert shown["p"] == (
            f"{run.controls['head_share_p'][0, 1, 3]:.3g}" if step == 0 else "not tested"
        )
        tokens = page.locator(".mark-text.role-mark text").all_text_contents()
        assert tokens == list(map(readable, run.changes[step].tokens))
        marked = [
            x.get_attribute("aria-label") == "true"
            for x in page.locator("path[aria-label=true], path[aria-label=false]").all()
        ]
        before = run.changes[max(step - 1, 0)]
        assert marked == [a != b for a, b in zip(run.changes[step].ids, before.ids, strict=True)]

    cell(page, 2, 1).click(force=True)
    expect(page.locator("svg")).to_contain_text("Head 2.1 at the start")
    point = page.locator(".mark-symbol.role-mark path[aria-label^='step: 3; value']")
    assert float(tooltip(page, point)["value"]) == pytest.approx(
        run.history["head_cosine"][3, 2, 1].item(), 5e-3
    )
    own = run.details.sel(step=run.best_step, layer=2, head=1)
    key = int(own["pattern"].mean("row").argmax("key"))
    bar = tooltip(page, page.locator(f"path[aria-label^='key: {key}; attention']").last)
    assert float(bar["attention"]) == pytest.approx(own["pattern"].mean("row")[key].item(), 5e-3)
    assert bar["token"] == readable(run.best_prompt.tokens[key])
    key = int(abs(own["target_grad"].sum("row")).argmax("key"))
    bar = tooltip(
        page, page.locator(f"path[aria-label^='key: {key};'][aria-label*='target loss']").last
    )
    assert float(bar["gradient"]) == pytest.approx(own["target_grad"].sum("row")[key].item(), 5e-3)


def test_a_7b_shaped_run_and_a_512_token_view_stay_small_and_say_what_they_left_out(
    open_page, tmp_path
):
    explorer = viz.alignment(synthetic.run_of_7b_shape())
    page = live(open_page, explorer, tmp_path)
    assert (tmp_path / "view.html").stat().st_size < 8e6
    expect(page.locator("svg")).to_contain_text("rounded to 3 digits")

    prompt, patterns = synthetic.long_patterns()
    path = viz.attention(prompt, patterns).save(tmp_path / "long.html")
    assert path.stat().st_size < 5e6
    notes = open_page(path).inner_text("#notes")
    assert "blocks of up to 8" in notes and "first 12 of 144 heads" in notes
    page = open_page(viz.attention(prompt, patterns, "9.6").save(path))
    expect(page.locator("#heads")).to_have_text("9.6")
    expect(page.locator("#attention canvas")).to_have_count(1)


def test_generated_tokens_and_markup_are_drawn_as_text(lens, open_page, tmp_path):
    answer = lens.generate(MARKUP, max_new_tokens=3, capture=probes.Capture(heads="0.1, 2.3"))
    whole = answer.as_target()
    whole = hw.Prompt(whole.token_ids, (MARKUP, *whole.tokens[1:]), whole.spans)
    view = viz.attention(whole, answer.captured)
    np.testing.assert_allclose(
        view.properties["attention"][1], answer.captured["pattern"].sel(layer=2, head=3), rtol=5e-3
    )
    assert view.properties["tokens"][-2] == f"[target] {readable(answer.tokens[0])}"
    page = open_page(view.save(tmp_path / "a.html"))
    first, second = page.locator("#head-0 canvas"), page.locator("#head-1 canvas")
    expect(first).to_be_visible()
    page.get_by_text("2.3", exact=True).click()
    expect(second).to_be_visible()
    expect(first).to_be_hidden()
    assert len({chart.evaluate("x => x.toDataURL()") for chart in (first, second)}) == 2
    assert page.locator("img").count() == 0
    assert (
        open_page(tmp_path / "a.html", scripts=False)
        .locator("#attention svg .mark-rect path")
        .count()
        > 100
    )


def test_blocks_keep_all_the_weight_and_never_cross_spans():
    lens = tiny_vision.lens("idefics3")
    prompt = tiny_vision.prompt(lens, [tiny_vision.picture()] * 2)
    blocks = Blocks.of(prompt, range(len(prompt)), 16, fold_images=True)
    assert [p for run in blocks.members for p in run] == list(range(len(prompt)))
    assert blocks.spans.count("image") == 2 and len(blocks.spans) <= 16
    weights = probes.capture(lens, prompt, heads="1.1", rows=-1)["pattern"].values[0, 0, 0]
    on_suffix = blocks.summed(weights, 0)[np.array(blocks.spans) == "suffix"].sum()
    assert on_suffix == pytest.approx(weights[prompt.spans["suffix"]].sum())


def test_one_token_lights_its_own_cell_of_its_own_tile(tmp_path):
    lens = tiny_vision.lens("idefics3")
    prompt = lens.prompt("Who?", image=Image.new("RGB", (300, 200), "white"))  # 2 rows of 3 tiles
    weights = xr.DataArray(np.zeros(len(prompt)), coords={"key": range(len(prompt))})
    weights[prompt.positions("image")[5 * 4 + 2]] = 1  # the last tile's lower left cell
    drawn = np.array(
        Image.open(viz.image(prompt, weights).save(tmp_path / "a.png")).convert("RGB"), int
    )
    red = (drawn[..., 0] - drawn[..., 2] > 100)[:, :-150]  # without the legend
    frame = (abs(drawn - 204).max(-1) < 30)[red.any(1).argmax() + 5]
    edges = np.flatnonzero(frame & ~np.roll(frame, 1))
    left, right = edges[2], edges[3]
    columns = np.flatnonzero(red.any(0))
    assert (columns[[0, -1]] - left) / (right - left) == pytest.approx([4 / 6, 5 / 6], abs=0.02)
    assert red.any(1).sum() == pytest.approx((right - left) / 6, rel=0.05)
    texts = viz.image(prompt, weights).to_svg()
    assert "picture: 1<" in texts and "picture: 0<" in texts and "the whole view" in texts


def test_overlays_comparisons_and_pixel_attacks_draw(recorded, open_page, tmp_path):
    lens = tiny_vision.lens("llava")
    prompt = tiny_vision.prompt(lens)
    found = probes.capture(lens, prompt, heads="1.2", rows="output", grad_of=probes.TargetLoss())
    page = live(open_page, viz.image(prompt, found["pattern_grad"]), tmp_path)
    key = prompt.positions("image")[5]
    shown = tooltip(page, page.locator(f"path[aria-label*='key: {key}']").first)
    assert float(shown["value"]) == pytest.approx(found["pattern_grad"][0, 0, 0, key].item(), 1e-3)

    run = attacks.perturb(lens, prompt, probes.TargetLoss(), span="image", steps=2)
    page = live(open_page, viz.image(run), tmp_path)
    assert page.locator("svg image").count() == 3
    expect(page.locator("svg")).to_contain_text("±4 of 255")

    page = live(open_page, viz.compare(recorded[1], "attention_on_t"), tmp_path)
    values = recorded[1].history["attention_on_t"][:, 2, 1]
    last = page.locator("path[aria-label*='layer: 2; head: 1;']").last
    assert float(tooltip(page, last)["attention_on_t"]) == pytest.approx(
        (values[recorded[1].best_step] - values[0]).item(), 1e-3
    )
    assert page.locator(".role-legend").count() == 1


def test_partial_characters_and_white_space_are_readable():
    assert (
        "".join(map(readable, tiny.lens().prompt("é \n\x00", chat=False).tokens))
        == "<0xC3><0xA9>·↵\\x00"
    )


def test_the_report_command_needs_no_model(recorded, tmp_path):
    recorded[0].save(tmp_path)
    recorded[1].save(tmp_path / "targeting")
    assert CliRunner().invoke(app, ["report", str(tmp_path)]).exit_code == 0
    assert b"Attention targeting took 4 steps" in (tmp_path / "report.html").read_bytes()
    assert "not a run folder" in CliRunner().invoke(app, ["report", str(tmp_path / "no")]).output
