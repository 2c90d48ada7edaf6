import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformer_lens import TransformerBridge

import headwise as hw
from headwise import interventions, probes, studies
from headwise.core.provenance import provenance
from tests import tiny


def test_a_half_precision_checkpoint_loads_in_float32_unless_asked(tmp_path):
    tiny.model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    assert hw.load(tmp_path).cfg.dtype == torch.float32
    assert hw.load(tmp_path, dtype="bfloat16").cfg.dtype == torch.bfloat16


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(hw.HeadwiseError, match=re.escape(f"Could not load the model '{tmp_path}'")):
        hw.load(tmp_path)


def test_weights_are_never_left_random(model_folder, tmp_path):
    path = shutil.copytree(model_folder, tmp_path / "model") / "model.safetensors"
    weights = {name: x for name, x in load_file(path).items() if "1.mlp.up" not in name}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(hw.HeadwiseError, match=r"lacks 1 weights.*up_proj"):
        hw.load(path.parent)


def test_the_record_tells_checkpoints_apart(smollm):
    assert re.fullmatch("[0-9a-f]{40}", provenance(smollm)["revision"])
    samples = [
        provenance(tiny.lens(initializer_range=r))["weights_digest"] for r in (0.2, 0.2, 0.3)
    ]
    assert samples[0] == samples[1] != samples[2]


def test_importing_headwise_and_its_command_loads_no_torch():
    code = "import sys, headwise.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.weights
@pytest.mark.parametrize("name", ["gpt2", "smollm"])
def test_activations_equal_transformerlens_s_bridge(name, request):
    lens = request.getfixturevalue(name)
    bridge = TransformerBridge.boot_transformers(lens.model.name_or_path, device="cpu")
    ids = lens.prompt("What is the capital of France?", target=" Madrid").ids[None]
    with torch.no_grad():
        _, theirs = bridge.run_with_cache(ids)
    _, ours = lens.run_with_cache(ids)
    for layer in range(lens.cfg.n_layers):
        assert_close(ours["pattern", layer], theirs["pattern", layer], atol=1e-4, rtol=0)
        for site in ("q", "k", "v", "z", "attn_out", "mlp_out", "resid_post"):
            scale = theirs[site, layer].abs().max().item()
            assert_close(ours[site, layer], theirs[site, layer], atol=1e-4 * scale, rtol=0)


def test_a_device_map_that_offloads_a_layer_changes_no_result(model_folder, tmp_path):
    parts = ["embed_tokens", "rotary_emb", "norm", "layers.0", "layers.2"]
    places = {f"model.{part}": "cpu" for part in parts} | {
        "lm_head": "cpu",
        "model.layers.1": "disk",
    }
    split = hw.load(model_folder, device_map=places, offload_folder=tmp_path)
    assert split.cfg.blocks[1].out.weight.is_meta
    assert studies.check(split)["passed"].all()
    results = []
    for lens in (split, hw.load(model_folder, device_map="cpu")):
        prompt, adv = tiny.prompt(lens), probes.TargetLoss()
        shares = probes.align(lens, prompt, adv, probes.AttentionLoss(), controls=0)["head_share"]
        results.append(
            [shares.values, interventions.ablate_heads(lens, prompt, adv, layers=2).values]
        )
    assert_close(*results)
