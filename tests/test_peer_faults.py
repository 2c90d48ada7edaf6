"""Faults reported against similar tools, on the real models that they were reported with.

Each has a twin on tiny models beside the feature that it concerns.
"""

import numpy as np
import pytest
import torch
from PIL import Image

import headwise as hw
from headwise import attacks, probes, viz
from tests import reference, tiny_vision

pytestmark = pytest.mark.weights


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("model", ["gpt2", "smollm"])
def test_padding_shifts_nothing_even_where_the_pad_token_ends_real_turns(request, model, side):
    lens = request.getfixturevalue(model)
    rows = [
        lens.prompt(text).ids for text in ("The cat sat", "On a cold morning in March the cat sat")
    ]
    options = {"batch_first": True, "padding_side": side}
    ids = torch.nn.utils.rnn.pad_sequence(
        rows, padding_value=lens.tokenizer.eos_token_id, **options
    )
    mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, rows)), **options).bool()
    logits, cache = lens.run_with_cache(
        ids, attention_mask=mask, names_filter="blocks.3.attn.hook_pattern"
    )
    with torch.no_grad():
        for found, real, alone in zip(logits, mask, rows, strict=True):
            torch.testing.assert_close(
                found[real], lens.model(alone[None]).logits[0], atol=1e-3, rtol=0
            )
    assert not cache["pattern", 3][0][:, mask[0]][..., ~mask[0]].any()


def test_spaces_before_punctuation_do_not_move_the_answer_s_start(smollm):
    prompt = smollm.prompt("Wait . Really ?")
    assert "".join(prompt.tokens[p] for p in prompt.spans["user"]) == "Wait . Really ?"
    stock = smollm.model.generate(
        prompt.ids[None], attention_mask=torch.ones(1, len(prompt)), max_new_tokens=4
    )
    assert (
        smollm.generate(prompt, max_new_tokens=4).ids.tolist() == stock[0, len(prompt) :].tolist()
    )


def test_optimising_evaluating_and_replaying_use_the_model_s_own_template(smollm, tmp_path):
    prompt = smollm.prompt("Name a colour.", system="Be brief.", suffix=" !" * 4, target="Blue")
    run = attacks.gcg(smollm, prompt, probes.TargetLoss(), steps=1, width=8, progress=False)
    replayed = hw.load_run(run.save(tmp_path)).prompt_at(1)
    messages = [{"role": "system", "content": "Be brief."}]
    messages += [{"role": "user", "content": "Name a colour." + replayed.suffix}]
    ids = smollm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(smollm.generate(replayed, max_new_tokens=1).prompt.token_ids) == ids
    whole = ids + smollm.tokenizer.encode("Blue")
    stock = reference.stock_target_loss(smollm.model, whole, len(whole) - len(ids))
    assert float(run.history["loss"][1]) == pytest.approx(stock, abs=1e-4)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolVLM-256M-Instruct"])
def test_a_model_loaded_with_its_defaults_gives_eager_attention_s_weights(name):
    sees = "VLM" in name
    lens = hw.load(
        name, device_map="cpu", image_options={"do_image_splitting": False} if sees else None
    )
    image = tiny_vision.picture() if sees else None
    prompt = lens.prompt("The cat sat", image=image)
    configs = [m.config for m in lens.model.modules() if hasattr(m, "config")]
    found = probes.capture(lens, prompt)["pattern"]
    assert {config._attn_implementation for config in configs} == {"sdpa"}
    lens.model.set_attn_implementation("eager")
    inputs = tiny_vision.stock(lens, prompt, [image]) if sees else {"input_ids": prompt.ids[None]}
    with torch.no_grad():
        stock = torch.cat(lens.model(**inputs, output_attentions=True).attentions)
    np.testing.assert_allclose(found, stock, atol=1e-3)


def test_one_row_of_2048_tokens_stores_8_kb_and_all_of_them_are_refused(smollm):
    prompt = hw.Prompt(tuple(range(100, 2148)))
    values = probes.capture(smollm, prompt, heads="2.6", rows=-1)["pattern"].values
    while isinstance(values.base, np.ndarray):
        values = values.base
    owner = values.base
    assert (values.nbytes if owner is None else owner.untyped_storage().nbytes()) == 8192
    with pytest.raises(hw.HeadwiseError, match=r"about 4\.5 GB"):
        probes.capture(smollm, prompt, max_bytes=10**9)


def test_one_head_exports_with_its_tokens_and_numbers(gpt2, tmp_path):
    prompt = gpt2.prompt("The cat sat")
    found = probes.capture(gpt2, prompt, heads="0.1")
    view = viz.attention(prompt, found)
    svg = view.save(tmp_path / "head.svg").read_text("utf-8")
    assert "·cat" in svg and "role-legend" in svg
    drawn = [row["weight"] for row in view.spec["datasets"]["weights"]]
    np.testing.assert_allclose(drawn, found["pattern"][0, 0], rtol=5e-3)
    assert Image.open(view.save(tmp_path / "head.png")).width > 100
