"""Work is cut into pieces that fit, or refused beforehand with a setting or a size."""

import json

import pytest
import torch
import transformers
import xarray as xr
from torch.testing import assert_close
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, interventions, probes
from headwise.cli import app
from headwise.core import loading, placement
from headwise.core.passes import attention, memory
from headwise.studies.judging import judges
from tests import tiny

ADV = probes.TargetLoss()
CUDA = [torch.device("cuda", index) for index in range(2)]


@pytest.fixture
def free(monkeypatch):
    def limited(n_bytes):
        monkeypatch.setattr(memory, "free_bytes", lambda _: n_bytes)
        monkeypatch.setattr(memory, "_TRIFLE", 0)

    return limited


class FetchedError(Exception):
    pass


@pytest.fixture
def load_7b(tmp_path, monkeypatch):
    """What `from_pretrained` would be asked for, with these GB free on the CPU and each GPU."""
    transformers.LlavaConfig().save_pretrained(tmp_path)

    def fetch(_, __, options):
        raise FetchedError(options)

    def load(cpu, gpus=(), devices=CUDA, **options):
        room = dict(zip([torch.device("cpu"), *devices], [cpu, *gpus], strict=False))
        monkeypatch.setattr(placement, "accelerators", lambda: devices[: len(gpus)])
        monkeypatch.setattr(placement, "free_bytes", lambda device: int(1e9 * room[device]))
        with pytest.raises(FetchedError) as asked:
            hw.load(tmp_path, **options)
        return asked.value.args[0]

    monkeypatch.setattr(loading._Loader, "_processor", lambda *_: None)
    monkeypatch.setattr(loading, "_weights", fetch)
    return load


def test_float32_stays_where_it_fits_and_spreads_where_it_must(load_7b):
    assert load_7b(64)["dtype"] == torch.float32
    assert load_7b(8, [80, 80])["device_map"] == CUDA[0]
    assert load_7b(8, [10, 80])["device_map"] == CUDA[1]
    spread = load_7b(64, [24, 24])
    assert (spread["device_map"], set(spread["max_memory"])) == ("balanced", {0, 1})
    mps = [torch.device("mps")]
    assert load_7b(64, [48], mps)["device_map"] == mps[0]
    assert load_7b(64, [64], mps, dtype="float64")["device_map"] is None


@pytest.mark.parametrize(
    ("cpu", "gpus", "words", "setting"),
    [
        (64, [24], "--dtype float16\\)", {"dtype": "float16"}),
        (20, [], "--dtype float16\\)", {"dtype": "float16"}),
        (64, [12], "--load-in-4bit", {"dtype": "float16", "load_in_4bit": True}),
        (64, [4], "--device-map auto", {"dtype": "float16", "device_map": "auto"}),
        (3, [], "offload_folder", {"device_map": "auto", "offload_folder": "layers"}),
    ],
)
def test_what_cannot_fit_is_refused_with_a_setting_that_does(load_7b, cpu, gpus, words, setting):
    with pytest.raises(hw.HeadwiseError, match=rf"needs about (29|30)\.\d GB.*{words}"):
        load_7b(cpu, gpus)
    load_7b(cpu, gpus, **setting)


def test_a_map_of_devices_is_checked_too(load_7b):
    with pytest.raises(hw.HeadwiseError, match="on cuda:0"):
        load_7b(64, [24], device_map={"": 0})
    load_7b(64, [24], device_map={"lm_head": 0, "model": "cpu"})
    for device in ("cuda:1", "gpu"):
        with pytest.raises(hw.HeadwiseError, match="There is no device"):
            load_7b(64, [24], device_map=device)


def test_a_model_judge_is_loaded_as_the_model_is(model_folder, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(judges, "load", lambda name, **options: asked.append(options) or 1 / 0)
    (data := tmp_path / "data.csv").write_text("question,target\nWho?,Ann")
    command = (
        f"study hallucination {model_folder} --data {data} --condition beams --judge model:big"
    )
    command += f" --max-new-tokens 1 --dtype bfloat16 --device-map cpu --out {tmp_path / 'out'}"
    CliRunner().invoke(app, command.split())
    assert asked[0] == {"dtype": "bfloat16", "device_map": "cpu"}


def test_a_slice_of_positions_is_all_that_is_counted_and_computed(lens, prompt):
    _, whole = lens.run_with_cache(prompt, grad_of=ADV)
    size = sum(x.nbytes for x in whole.values()) // len(prompt)
    for where, kept in [(-1, [-1]), ([5, 2, 5], [5, 2, 5]), ((3, 6), [3, 4, 5])]:
        _, cache = lens.run_with_cache(prompt, grad_of=ADV, pos_slice=where, max_bytes=3 * size)
        assert_close(cache["pattern", 1], whole["pattern", 1][:, :, kept], atol=1e-5, rtol=1e-4)
        assert_close(
            cache["hook_embed_grad"], whole["hook_embed_grad"][:, kept], atol=1e-4, rtol=1e-4
        )
    with pytest.raises(hw.HeadwiseError, match="would store"):
        lens.run_with_cache(prompt, grad_of=ADV, pos_slice=-1, max_bytes=size - 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_only_the_heads_asked_for_have_their_weights_formed(family, monkeypatch):
    lens, shapes, softmax_of = tiny.lens(family), [], attention.softmax_of
    prompt = tiny.prompt(lens)
    expected = probes.capture(lens, prompt, grad_of=ADV).sel(layer=[1], head=[3])
    monkeypatch.setattr(attention, "MOST_WEIGHTS", len(prompt) ** 2)
    monkeypatch.setattr(
        attention,
        "softmax_of",
        lambda x, *a, **k: shapes.append(x.numel()) or softmax_of(x, *a, **k),
    )
    xr.testing.assert_allclose(
        probes.capture(lens, prompt, heads="1.3", grad_of=ADV), expected, atol=1e-4
    )
    assert max(shapes) == len(prompt) ** 2


def test_a_pass_that_cannot_fit_is_refused_before_it_begins(lens, prompt, free):
    calls = []
    lens.cfg.embed.register_forward_hook(lambda *_: calls.append(1))
    free(10_000)
    with pytest.raises(hw.HeadwiseError, match=r"A pass over \d+ tokens needs about .* MB"):
        lens.score(prompt, prompt.ids.repeat(3, 1), ADV)
    assert not calls and lens.chunks.tokens == 1024


def test_gcg_cuts_its_chunks_for_a_large_vocabulary_and_resumes_in_them(free, tmp_path):
    lens = tiny.lens(vocab_size=20_000)
    prompt, options = tiny.prompt(lens), {"width": 64, "progress": False}
    expected = attacks.gcg(lens, prompt, ADV, steps=2, **options)
    free(8_000_000)
    attacks.gcg(lens, prompt, ADV, steps=1, checkpoint=tmp_path, **options)
    assert (chunk := lens.chunks.tokens) < 1024
    free(10**12)
    other = tiny.lens(vocab_size=20_000)
    run = attacks.gcg(other, prompt, ADV, steps=2, checkpoint=tmp_path, **options)
    assert run.changes == expected.changes
    assert (run.provenance["chunk_tokens"], other.chunks.tokens) == (chunk, 1024)


@pytest.mark.parametrize("method", ["exact", "attribution"])
@pytest.mark.parametrize("to", ["zero", "position_mean", "resample"])
def test_a_sweep_takes_its_prompts_in_groups(lens, free, method, to):
    words = ["my", "the", "and", "is", "not"]
    prompts = [lens.prompt(f"I like {word} cat", target="red") for word in words] * 2
    options = {"to": to, "reference": None if to == "zero" else prompts, "method": method}
    weights = torch.arange(10.0)

    def swept():
        return [
            interventions.ablate_heads(lens, prompts, metric, **options)
            for metric in (ADV, lambda x: weights * x[:, 0].log_softmax(-1)[:, 5])
        ]

    expected = swept()
    free(200_000)
    for found, wanted in zip(swept(), expected, strict=True):
        xr.testing.assert_allclose(found, wanted, atol=2e-4)


def test_many_prompts_are_answered_a_few_at_a_time(lens, free):
    prompts, sizes = [f"my cat{' !' * n}" for n in range(12)], []
    expected = [answer.text for answer in lens.generate(prompts, max_new_tokens=3)]
    lens.cfg.embed.register_forward_hook(lambda _, ids, __: sizes.append(len(ids[0])))
    free(500_000)
    assert [answer.text for answer in lens.generate(prompts, max_new_tokens=3)] == expected
    assert 1 < max(sizes) < 12


def test_each_way_of_naming_a_precision(tmp_path):
    tiny.model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"dtype": None}))
    found = [hw.load(tmp_path, dtype=name).cfg.dtype for name in (None, "auto", "half")]
    assert found == [torch.bfloat16, torch.bfloat16, torch.float16]
    with pytest.raises(hw.HeadwiseError, match="float16"):
        hw.load(tmp_path, dtype="fp16")


def test_a_gradient_through_soft_caps_counts_their_weights(free):
    lens = tiny.lens("gemma2")
    prompt = tiny.prompt(lens, " cat" * 100)
    free(1_500_000)
    lens.loss(prompt, ADV)
    with pytest.raises(hw.HeadwiseError, match="with gradients needs"):
        lens.run_with_cache(prompt, names_filter="hook_embed", grad_of=ADV)
