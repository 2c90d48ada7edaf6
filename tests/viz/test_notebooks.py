"""The example notebooks run, and views work inside JupyterLab."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from playwright.sync_api import expect

from headwise import probes, viz

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.weights
@pytest.mark.parametrize(
    ("name", "views"), [("one_head", 3), ("an_attack", 2), ("a_picture", 2), ("a_circuit", 4)]
)
def test_a_notebook_runs_and_shows_its_views(name, views, tmp_path):
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", 4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert (
        sum("<iframe" in output.get("data", {}).get("text/html", "") for output in outputs) == views
    )


@pytest.fixture
def jupyterlab(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    folders = {
        f"JUPYTER_{kind}_DIR": str(tmp_path / kind) for kind in ("CONFIG", "DATA", "RUNTIME")
    }
    environment = os.environ | folders
    settings = tmp_path / "CONFIG/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True)
    (settings / "themes.jupyterlab-settings").write_text('{"theme": "JupyterLab Dark"}')
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        f"--port={port}",
        "--IdentityProvider.token=test",
    ]
    options += [
        "--LabApp.news_url=",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            while server.poll() is None and not list(
                (tmp_path / "RUNTIME").glob("jpserver-*.json")
            ):
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}", environment
        finally:
            server.terminate()


@pytest.mark.browser
def test_several_saved_views_work_in_jupyterlab_with_no_kernel(
    jupyterlab, chromium, recorded, lens, tmp_path
):
    prompt = recorded[0].best_prompt
    views = [
        viz.alignment(recorded[0]),
        viz.alignment(recorded[1]),
        viz.attention(prompt, probes.capture(lens, prompt, heads="1.2")),
    ]
    outputs = [
        nbformat.v4.new_output("display_data", {"text/html": v._repr_html_()}) for v in views
    ]
    address, environment = jupyterlab
    for name in ("trusted", "untrusted"):
        cells = [nbformat.v4.new_code_cell(f"# {name}", outputs=outputs)]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / f"{name}.ipynb")
    trust = [
        sys.executable,
        "-c",
        "from nbformat.sign import TrustNotebookApp as app; app.launch_instance()",
        "trusted.ipynb",
    ]
    subprocess.run(trust, cwd=tmp_path, env=environment, check=True)

    with chromium.new_context(viewport={"width": 1500, "height": 1200}) as context:
        outside = []
        context.route(
            lambda url: not url.startswith(address),
            lambda route: (outside.append(route.request.url), route.abort()),
        )
        page = context.new_page()
        page.goto(f"{address}/doc/tree/trusted.ipynb?token=test")
        page.locator(".jp-Dialog").get_by_role("button", name="No Kernel").click(timeout=60_000)
        first, second, third = (
            page.frame_locator(".jp-OutputArea iframe").nth(i) for i in range(3)
        )
        first.locator("figure.live input[type=range]").fill("1")
        expect(first.locator("svg")).to_contain_text("head_share at step 1")
        expect(second.locator("figure.live svg")).to_contain_text("head_share at step 4")
        third.locator("canvas").first.wait_for(state="attached")
        expect(page.locator("img.headwise-still").first).to_be_hidden()
        page.screenshot(path=tmp_path / "lab.png")

        page.goto(f"{address}/doc/tree/untrusted.ipynb?token=test&reset")
        expect(page.locator(".jp-OutputArea img:visible").first).to_be_visible(timeout=60_000)
        assert not outside
