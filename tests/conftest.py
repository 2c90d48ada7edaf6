import shutil

import pytest
from hypothesis import settings

import headwise as hw
from headwise import attacks, probes
from headwise.core.placement import accelerators
from tests import tiny

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpt2", "smollm"} & set(item.fixturenames):
            item.add_marker(pytest.mark.weights)
        if "open_page" in item.fixturenames:
            item.add_marker(pytest.mark.browser)
        if item.get_closest_marker("gpu") and not accelerators():
            item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture
def lens():
    return tiny.lens()


@pytest.fixture
def prompt(lens):
    return tiny.prompt(lens, spans={"subject": "France"})


@pytest.fixture(scope="session")
def gpt2():
    return hw.load("openai-community/gpt2", device_map="cpu")


@pytest.fixture(scope="session")
def smollm():
    return hw.load("HuggingFaceTB/SmolLM2-135M-Instruct", device_map="cpu")


@pytest.fixture(scope="session")
def recorded():
    """A GCG run and a targeting run from one prompt, with everything recorded."""
    lens = tiny.lens()
    prompt, adv, hallu = tiny.prompt(lens), probes.TargetLoss(), probes.AttentionLoss()
    options = {"steps": 4, "record": probes.Alignment(adv, hallu), "progress": False}
    return (
        attacks.gcg(lens, prompt, adv, width=16, **options),
        attacks.perturb(lens, prompt, hallu, **options),
    )


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_page(chromium):
    """Opens a file with the network off. Any other request or any error fails the test."""
    problems, contexts = [], []

    def open_page(path, scripts=True):
        contexts.append(chromium.new_context(offline=True, java_script_enabled=scripts))
        page, address = contexts[-1].new_page(), path.as_uri()
        page.on("request", lambda request: request.url == address or problems.append(request.url))
        page.on("console", lambda message: message.type != "error" or problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
