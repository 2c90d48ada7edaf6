"""The size of the largest views, and how soon they answer, in Chromium."""

import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from playwright.sync_api import Page, sync_playwright
from workload import timed

from headwise import viz

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.viz import synthetic

# From the event to the second frame after it, by which time the change has been painted.
_CLOCK = """event => { window.answered = new Promise(done => addEventListener(event, () => {
    const start = performance.now();
    requestAnimationFrame(() => requestAnimationFrame(() => done(performance.now() - start)));
}, {capture: true, once: true})) }"""


def response(page: Page, name: str, event: str, act: Callable[[int], object]) -> None:
    times = []
    for trial in range(1, 10):
        page.evaluate(_CLOCK, event)
        act(trial)
        times.append(page.evaluate("window.answered"))
        page.wait_for_timeout(300)
    print(f"  {name}: {statistics.median(times):.0f} ms, at most {max(times):.0f}")


def main() -> None:
    run, (prompt, patterns) = synthetic.run_of_7b_shape(), synthetic.long_patterns()
    with TemporaryDirectory() as folder, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, path = (
            browser.new_page(viewport={"width": 1300, "height": 1400}),
            Path(folder, "a.html"),
        )

        def opened(name: str, make: Callable[[], viz.View], ready: str) -> None:
            seconds = timed(lambda: make().save(path))
            print(f"{name}: {path.stat().st_size / 1e6:.1f} MB, made in {seconds:.1f} s")
            page.goto(path.as_uri())
            page.locator(ready).first.wait_for()
            page.wait_for_timeout(5000)

        opened("Explorer, 32 x 32 heads, 80 steps", lambda: viz.alignment(run), "figure.live")
        response(
            page, "slider", "input", lambda i: page.locator("input[type=range]").fill(str(7 * i))
        )
        cells = page.locator(".mark-rect.role-mark path[aria-label*='head: 3;']")
        response(page, "click", "click", lambda i: cells.nth(i).click(force=True))
        opened(
            "Attention, 512 tokens, 12 of 144 heads",
            lambda: viz.attention(prompt, patterns),
            "canvas",
        )
        response(page, "click", "click", lambda i: page.get_by_text(f"0.{i}", exact=True).click())


if __name__ == "__main__":
    main()
