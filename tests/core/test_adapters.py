"""Adapted, quantised, compiled and offloaded models give what their plain twins give."""

import copy
import weakref

import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import headwise as hw
from headwise import attacks, probes, studies
from headwise.cli import app
from headwise.core.model import weights
from headwise.core.passes import kernels
from headwise.core.provenance import provenance
from headwise.probes import spaces
from tests import surface, tiny, tiny_vision
from tests.surface import ADV, HALLU

CLOSE = {"atol": 1e-3, "rtol": 1e-3}
EVERYWHERE = ["q_proj", "v_proj", "o_proj", "down_proj", "embed_tokens", "lm_head"]


def adapted(model, targets=EVERYWHERE, **options):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.5, **options)
        wrapped = peft.get_peft_model(model, config)
        for name, parameter in wrapped.named_parameters():
            if "lora_" in name and "magnitude" not in name:
                parameter.data.normal_(std=0.1)
    return wrapped


def lens_on(model):
    return hw.Lens(model, tiny.tokenizer())


def same_as(model, twin):
    surface.assert_same(surface.of_text(lens_on(model)), surface.of_text(lens_on(twin)), **CLOSE)


@pytest.mark.parametrize("options", [{}, {"use_dora": True, "targets": ["v_proj", "lm_head"]}])
def test_an_adapter_equals_the_merged_model(options):
    model = adapted(tiny.model(), **options)
    same_as(model.train(), copy.deepcopy(model).merge_and_unload().eval())
    lens = lens_on(model)
    assert studies.check(lens)["passed"].all()
    with model.disable_adapter():
        assert lens.loss(tiny.prompt(lens), ADV) == pytest.approx(
            tiny.lens().loss(tiny.prompt(lens), ADV)
        )


def test_an_adapter_s_folder_loads_with_its_base(model_folder, tmp_path):
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(model_folder))
    model.save_pretrained(tmp_path)
    lens, twin = hw.load(tmp_path), lens_on(model.merge_and_unload())
    prompt = tiny.prompt(lens)
    assert lens.loss(prompt, ADV) == pytest.approx(twin.loss(prompt, ADV), rel=1e-5)
    assert provenance(lens)["adapters"] == ["default × 4"]
    assert CliRunner().invoke(app, ["check", str(tmp_path), "--load-in-4bit"]).exit_code == 0
    saved = load_file(path := tmp_path / "adapter_model.safetensors")
    save_file({name: x for name, x in saved.items() if "layers.1" not in name}, path)
    with pytest.raises(hw.HeadwiseError, match="missing adapter keys"):
        hw.load(tmp_path)


def test_an_adapter_that_adds_tokens_of_its_own_is_refused():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(hw.HeadwiseError, match="PROMPT_TUNING"):
        hw.Lens(peft.get_peft_model(tiny.model(), config))


def _blocks_compiled(model, backend):
    for index, block in enumerate(model.model.layers):
        model.model.layers[index] = torch.compile(block, backend=backend)
    return model


@pytest.mark.parametrize(
    "compiled",
    [
        lambda model, backend: torch.compile(model, backend=backend),
        lambda model, backend: model.compile(backend=backend) or model,
        lambda m, backend: setattr(m, "forward", torch.compile(m.forward, backend=backend)) or m,
        _blocks_compiled,
    ],
)
def test_a_compiled_model_runs_as_written(compiled):
    graphs = []
    lens = lens_on(compiled(tiny.model(), lambda graph, _: graphs.append(1) or graph))
    before = tiny.state(lens.model)
    found, expected = (
        probes.align(x, tiny.prompt(x), ADV, HALLU, controls=0) for x in (lens, tiny.lens())
    )
    assert found.equals(expected) and studies.check(lens)["passed"].all()
    assert not graphs and tiny.state(lens.model) == before


def test_load_takes_layers_left_on_the_disk(model_folder, tmp_path):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.1", "model.norm", "lm_head"], "disk"
    )
    places |= dict.fromkeys(["model.layers.0", "model.layers.2", "model.rotary_emb"], "cpu")
    lens = hw.load(model_folder, device_map=places, offload_folder=tmp_path)
    assert lens.cfg.unembed.weight.is_meta
    same_as(lens.model, tiny.model())
    assert provenance(lens)["weights_digest"] == provenance(tiny.lens())["weights_digest"]


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    tiny.model(hidden_size=64, intermediate_size=128, initializer_range=0.12).save_pretrained(
        folder
    )
    tiny.tokenizer().save_pretrained(folder)
    return folder


def test_four_bits_equal_the_dequantised_model(wide_folder):
    lens = hw.load(wide_folder, load_in_4bit=True)
    before = provenance(lens)
    assert before["quantisation"] == "nf4"
    twin = hw.load(wide_folder, load_in_4bit=True).model.dequantize()
    same_as(lens.model, twin)
    assert provenance(lens) == before
    lens.cfg.blocks[0].out.weight.quant_state.absmax.mul_(2)
    assert provenance(lens)["weights_digest"] != before["weights_digest"]


def test_four_bits_keep_their_gradients_after_the_stock_model_has_repacked_them(wide_folder):
    lens = hw.load(wide_folder, load_in_4bit=True)
    prompt = tiny.prompt(lens)
    before = probes.align(lens, prompt, ADV, HALLU, controls=0)
    with torch.no_grad():
        lens.model(prompt.ids[None])
    after = probes.align(lens, prompt, ADV, HALLU, controls=0)
    assert after["target_norm"] == pytest.approx(float(before["target_norm"]), rel=0.1)
    assert after["cosine"] == pytest.approx(float(before["cosine"]), abs=0.05)


def test_a_graph_keeps_no_dequantised_matrix(wide_folder, monkeypatch):
    lens, made, most = hw.load(wide_folder, load_in_4bit=True), weakref.WeakValueDictionary(), []

    def counted(layer):
        made[len(most)] = matrix = weights.stored_matrix(layer)
        most.append(len(made))
        return matrix

    monkeypatch.setattr(kernels, "stored_matrix", counted)
    probes.align(lens, tiny.prompt(lens), ADV, HALLU, controls=1)
    assert len(most) > 40 and max(most) == 1


def test_in_eight_bits_the_reported_loss_is_that_of_the_prompt_alone(wide_folder):
    lens = hw.load(
        wide_folder, quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)
    )
    record = probes.Alignment(ADV, HALLU, controls=1)
    run = attacks.gcg(
        lens, tiny.prompt(lens), ADV, steps=3, width=24, record=record, progress=False
    )
    for step in range(4):
        prompt = run.prompt_at(step)
        logits = lens.model(prompt.ids[None]).logits[0, prompt.output_rows]
        stock = -logits.log_softmax(-1).gather(1, prompt.ids[prompt.spans["target"], None]).sum()
        assert run.history["loss"][step] == pytest.approx(stock.item(), abs=1e-3)
    assert_allclose(
        run.history["head_share"].sum(["layer", "head"]), run.history["cosine"], atol=1e-3
    )


@pytest.mark.parametrize("family", ["llava", "minigpt4"])
def test_in_four_bits_the_tower_keeps_its_precision(family, tmp_path):
    name, sources, *_ = tiny_vision.minigpt4_files()
    if family == "llava":
        name, sources, plain = tmp_path, {}, tiny_vision.lens(family)
        plain.model.save_pretrained(name)
        plain.processor.save_pretrained(name)
    lens = hw.load(name, load_in_4bit=True, **sources)
    inside = {
        m
        for block in lens.cfg.blocks
        for m in block.whole.modules()
        if isinstance(m, torch.nn.Linear)
    }
    assert set(lens.cfg.fetched) == inside
    assert studies.check(lens)["passed"].all()


def test_a_sample_of_the_weights_says_so_and_is_near_the_whole(monkeypatch):
    lens = tiny.lens(hidden_size=128, initializer_range=0.08)
    prompt, options = tiny.prompt(lens), {"space": "weights", "controls": 0}
    whole = probes.align(lens, prompt, ADV, HALLU, **options)
    monkeypatch.setattr(spaces, "_MOST_RANKED", 0)
    monkeypatch.setattr(spaces, "_SAMPLE", 30_000)
    sampled = probes.align(lens, prompt, ADV, HALLU, **options)
    assert (
        "spearman_sample" not in whole.attrs and 29_900 < sampled.attrs["spearman_sample"] <= 30_000
    )
    assert sampled.drop_vars("spearman").equals(whole.drop_vars("spearman"))
    assert 0 < abs(sampled["spearman"] - whole["spearman"]) < 0.02


@pytest.mark.parametrize("space", ["embeddings", "tokens", "weights"])
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "mixtral"])
def test_forward_mode_equals_a_second_derivative(family, space):
    lens = tiny.lens(family)
    arguments = lens, tiny.prompt(lens), ADV, [HALLU, probes.AttentionLoss(heads="1.1"), ADV]
    lean = surface.in_forward_mode(probes.align, *arguments, space=space, controls=2)
    surface.assert_same(
        {0: lean}, {0: probes.align(*arguments, space=space, controls=2)}, atol=1e-4, rtol=1e-3
    )


def test_added_tokens_get_the_adapter_s_rows_and_never_random_ones(model_folder, tmp_path):
    def saved(name, rows, **options):
        base, tokenizer = (
            transformers.AutoModelForCausalLM.from_pretrained(model_folder),
            tiny.tokenizer(),
        )
        tokenizer.add_tokens([f"<new {n}>" for n in range(30)])
        base.resize_token_embeddings(rows, mean_resizing=False)
        model = adapted(base, ["v_proj"], **options).eval()
        model.save_pretrained(tmp_path / name, save_embedding_layers=False)
        tokenizer.save_pretrained(tmp_path / name)
        return lens_on(model)

    for name, rows, options in [
        ("whole", 448, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("none", 384, {}),
    ]:
        twin, lens = saved(name, rows, **options), hw.load(tmp_path / name)
        assert lens.loss(tiny.prompt(lens), ADV) == pytest.approx(twin.loss(tiny.prompt(twin), ADV))
    with pytest.raises(hw.HeadwiseError, match="There is no token id"):
        lens.loss(lens.prompt("<new 29>", target="red"), ADV)
    saved("half", 448, modules_to_save=["embed_tokens"])
    with pytest.raises(hw.HeadwiseError, match="left random"):
        hw.load(tmp_path / "half")


def test_an_adapter_on_a_base_on_the_disk_rewrites_no_weights(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(model_folder), ["v_proj"])
    model.save_pretrained(tmp_path / "adapter")
    options = {
        "device_map": "auto",
        "max_memory": {"cpu": "120KB"},
        "offload_folder": str(tmp_path / "layers"),
    }
    with pytest.raises(hw.HeadwiseError, match="are on the disk"):
        hw.load(tmp_path / "adapter", **options)
    assert not list(tmp_path.rglob("model.safetensors"))


def test_replicated_layers_equal_the_stock_model():
    model = adapted(tiny.model(), ["v_proj"], layer_replication=[(0, 2), (1, 3)]).eval()
    lens = lens_on(model)
    assert lens.cfg.n_layers == 4 and studies.check(lens)["passed"].all()
