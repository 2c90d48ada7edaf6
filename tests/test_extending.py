"""Each example of docs/extending.md is short, right on a tiny model, and resumes."""

import ast
import inspect
import re
from collections import Counter
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import headwise as hw
from headwise import attacks, extend, interventions, probes, studies
from tests import reference, tiny, tiny_vision

ROOT = Path(__file__).parents[1]
BLOCKS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.S)
SOURCES = {path: ast.parse(path.read_text("utf-8")) for path in ROOT.glob("headwise/**/*.py")}


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(vars(hw), "load", lambda _: tiny.lens())

    def run(word, *changes):
        (code,) = (block for block in BLOCKS if word in block)
        for old, new in changes:
            assert old in code
            code = code.replace(old, new)
        exec(BLOCKS[0] + code, names := {"__name__": __name__})
        return names

    return run


def test_the_examples_are_short_and_use_nothing_private():
    assert max(len(block.splitlines()) for block in BLOCKS) <= 25
    assert not re.search(r"headwise\.\w|\._\w", "".join(BLOCKS))


@pytest.mark.parametrize("word", ["towards", "Drift", "favour_question", "Entropy", "RandomSearch"])
def test_an_attack_with_one_s_own_method_resumes(example, word, tmp_path):
    example(word)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/step-*")}
    resumed = example(word, ("steps=2", "steps=4"))["run"]
    assert len(saved) == 3 and saved == {path: path.stat().st_mtime_ns for path in saved}
    unbroken = example(word, ("steps=2", "steps=4"), ("runs/", "others/"))["run"]
    assert resumed.changes == unbroken.changes
    xr.testing.assert_identical(resumed.history, unbroken.history)
    xr.testing.assert_identical(resumed.details, unbroken.details)


@pytest.mark.parametrize(
    ("word", "change"),
    [
        ("towards", ("about cats", "about dogs")),
        ("Drift", ("(0, 2)", "(1, 2)")),
        ("favour_question", ("3 * weights", "3.1 * weights")),
        ("Entropy", ("prompt).mean()", "prompt).max()")),
        ("Silence", ("- lens.loss", "+ lens.loss")),
        ("Silence", ("Ablate(self.heads)", "Scale(self.heads, 2)")),
    ],
)
def test_the_same_names_with_other_code_are_refused(example, word, change):
    example(word)
    with pytest.raises(hw.HeadwiseError, match="a saved number no longer comes out"):
        example(word, change)


def test_the_direction_loss_and_its_terms_are_the_stock_model_s(example, tmp_path):
    found = example("towards")
    run, model, streams = found["run"], found["lens"].model, []
    prompt = run.prompt_at(2)
    with model.model.layers[2].register_forward_hook(lambda *a: streams.append(a[2][0])):
        nll = reference.stock_target_loss(model, prompt.ids, len(prompt.spans["target"]))
    along = -(streams[0][reference.output_rows(prompt)] @ found["direction"]).mean().item()
    history = hw.load_run(run.save(tmp_path / "saved")).history.sel(step=2)
    assert_allclose(history["loss_terms"], [nll, along], 1e-4)
    assert_allclose([*history["weight"], history["loss"]], [1, 0.5, nll + along / 2], 1e-4)
    assert history["term"][0] == "TargetLoss()"


def by_raw_hooks(lens, prompt):
    """Its next logits, alone and whole, with the same edit made by hand."""

    def favour(pattern, hook):
        head = {1: 0, 2: 1}[hook.layer()]
        pattern[:, head, :, prompt.spans["user"]] *= 3
        return pattern / pattern.sum(-1, keepdim=True)

    names = [f"blocks.{layer}.attn.hook_pattern" for layer in (1, 2)]
    return lens.run_with_hooks(prompt, fwd_hooks=[(names, favour)])[0].detach()


def test_the_attention_edit_is_right_in_a_padded_batch_and_under_vcd(example):
    edit, lens = example("favour_question")["focused"].edits[0], tiny_vision.lens("llava")
    image, vcd = tiny_vision.picture(), interventions.VCD(beta=0)
    prompts = [
        lens.prompt(text, image=image) for text in ("my cat", "What is the capital of France?")
    ]
    answers = lens.edited(edit).generate(prompts, max_new_tokens=4, decoding=vcd)
    for prompt, answer in zip(prompts, answers, strict=True):
        whole = answer.as_target()
        noised = replace(whole, pictures=vcd.noised(prompt).pictures)
        clean, contrast = (by_raw_hooks(lens, p)[whole.output_rows] for p in (whole, noised))
        assert answer.ids.tolist() == (2 * clean - contrast).argmax(-1).tolist()
        assert_allclose(answer.trace["contrast_logit"], contrast[range(4), answer.ids], atol=1e-4)
        assert not torch.allclose(clean, lens(whole)[0, whole.output_rows], atol=1e-2)


def test_the_random_search_reports_stock_losses_and_never_rises(example):
    found = example("RandomSearch", ("steps=2", "steps=5"))
    run, model = found["run"], found["lens"].model
    count = len(run.start[0].spans["target"])
    stock = [reference.stock_target_loss(model, run.prompt_at(s).ids, count) for s in range(6)]
    assert_allclose(run.history["loss"], stock, 1e-5)
    assert stock == sorted(stock, reverse=True) and stock[-1] < stock[0]
    assert run.settings["search"] == "RandomSearch"


def test_the_study_gives_its_mean_and_resumes(example, tmp_path):
    found = example("Silence")
    lens, table = found["lens"], found["results"].tables["by_item"]
    prompts = [lens.prompt(q, target=t) for q, t in table[["question", "target"]].values]
    swept = interventions.ablate_heads(lens, prompts, probes.TargetLoss(), heads="2.1")
    assert found["results"].summary["value"][0] == pytest.approx(
        float((swept - swept["baseline"]).mean()), abs=1e-3
    )
    items = tmp_path / "runs/study/items"
    (items / "0002.json").unlink()
    written = (items / "0001.json").stat().st_mtime_ns
    pd.testing.assert_frame_equal(example("Silence")["results"].summary, found["results"].summary)
    assert (items / "0001.json").stat().st_mtime_ns == written
    with pytest.raises(hw.HeadwiseError, match="study=Silence"):
        studies.load(items.parent)
    with pytest.raises(hw.HeadwiseError, match=r"heads was '2\.1'"):
        studies.load(items.parent, study=found["Silence"](limit=4))


def test_the_family_s_sites_are_the_stock_model_s(example):
    found = example("BioGptConfig")
    stock = found["model"].eval()(torch.tensor([[5, 6, 7]]), output_hidden_states=True)
    torch.testing.assert_close(found["logits"], stock.logits)
    torch.testing.assert_close(found["cache"]["resid_pre", 1], stock.hidden_states[1])
    with pytest.raises(hw.HeadwiseError, match="no module in BioGptForCausalLM named 'model'"):
        hw.Lens(found["model"], family=extend.Family())


def test_objects_serve_where_names_do(example, tmp_path):
    found = example("RandomSearch")
    study = studies.Convergence(search=found["RandomSearch"], limit=2, steps=1, width=4, lam=0)
    studies.run(study, found["lens"], tmp_path / "a")
    assert "GCG here means RandomSearch." in studies.load(tmp_path / "a").sentences
    (data := tmp_path / "a.csv").write_text("question,target\nWho?,cat\n")
    edit, decoder = interventions.Scale(layers=1, by=-3), example("RunnerUp")["RunnerUp"]()
    both = interventions.Mitigation(edit, decoder)
    study = studies.Hallucination(data=data, conditions=[edit, both], max_new_tokens=3)
    studies.run(study, found["lens"], tmp_path / "b")
    said = studies.load(tmp_path / "b").tables["answers"]["answer"].tolist()
    view = found["lens"].edited(edit)
    assert said[1:] == [
        view.generate("Who?", max_new_tokens=3, decoding=d).text for d in (None, decoder)
    ]


def test_built_in_methods_take_from_core_only_what_extend_offers():
    # These belong to no method: with them the runners record and check which model did the work.
    plumbing = {"provenance", "identity", "require_repeated", "numbers_in", "fingerprint"}
    aliases = {
        "Promptable",
        "Prompts",
        "Images",
        "Message",
        "SpanSpec",
        "Seen",
        "Weights",
        "Stream",
        "Around",
        "SpecialReading",
    }
    public = {*aliases, *extend.__all__, *hw.__all__, *plumbing}
    for path, tree in SOURCES.items():
        if path.parent.name == "headwise" or {"core", "records"} & set(
            path.relative_to(ROOT).parts
        ):
            continue
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("headwise.core"):
                assert {alias.name for alias in node.names} <= public, path
            if isinstance(node, ast.Attribute) and "lens" in ast.unparse(node.value)[-4:]:
                assert not node.attr.startswith("_"), path


def test_no_two_types_share_a_name():
    names = Counter(
        name.lstrip("_")
        for tree in SOURCES.values()
        for node in tree.body
        for name in (
            [node.name]
            if isinstance(node, ast.ClassDef)
            else [getattr(t, "id", "") for t in getattr(node, "targets", ())]
        )
        if re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name)
    )
    assert [name for name, count in names.items() if count > 1] == []


def test_public_calls_show_their_real_signatures():
    packages = [
        import_module(f"headwise.{n}")
        for n in ("attacks", "circuits", "interventions", "probes", "studies")
    ]
    calls = [getattr(package, name) for package in packages for name in package.__all__]
    calls += [interventions.Mitigation.generate, hw.Lens.generate, hw.Lens.read, hw.Lens.hooks]
    open_ended = [
        call.__name__
        for call in filter(inspect.isfunction, calls)
        if any(p.kind == p.VAR_KEYWORD for p in inspect.signature(call).parameters.values())
    ]
    assert open_ended == ["run"]  # its settings are the fields of the study that is named
    assert "width" in inspect.signature(attacks.gcg).parameters
