"""Pictures in prompts, against each family's own processor and model."""

import json
import re
from functools import cache, partial

import accelerate
import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from numpy.testing import assert_allclose
from PIL import Image, ImageDraw
from torch.testing import assert_close

import headwise as hw
from headwise import attacks, interventions, probes
from headwise.core.model.vision.base import WithoutVideo
from headwise.records.picture import read_picture
from tests import reference, surface, tiny, tiny_vision
from tests.tiny_vision import FAMILIES, GRIDDED, picture

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ADV = probes.TargetLoss()
SIZES = [(70, 44), (30, 101), (64, 64)]
shared_lens = cache(tiny_vision.lens)


def whole_passes(lens):
    return lens.hooks([("hook_embed", lambda x, hook: None)])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [1, 2])
def test_ids_and_logits_equal_the_stock_processor_and_model(family, count):
    lens, images = shared_lens(family), [picture(), picture(30, 101, seed=1)][:count]
    prompt = tiny_vision.prompt(lens, images)
    inputs = tiny_vision.stock(lens, prompt, images)
    assert torch.equal(prompt.ids, inputs["input_ids"][0])
    assert torch.equal(
        prompt.spans["image"], (prompt.ids == lens.model.config.image_token_id).nonzero()[:, 0]
    )
    assert lens.tokenizer.decode(prompt.ids[prompt.spans["user"]]).strip() == "What is that?"
    assert prompt.target == " The sea is red"
    expected = lens.model(**inputs).logits
    assert_close(lens(prompt), expected, **CLOSE)
    assert_close(lens.run_with_cache(prompt)[0], expected, **CLOSE)
    assert (
        lens(tiny_vision.prompt(lens, [picture(seed=5), *images[1:]])) - expected
    ).abs().max() > 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_of_two_one_and_no_pictures_equals_solo_runs(family):
    lens = shared_lens(family)
    parts = [{"type": "image", "image": picture()}, {"type": "text", "text": "my cat"}]
    parts += [{"type": "image", "image": picture(30, 101)}, {"type": "text", "text": "the sea"}]
    prompts = [
        lens.prompt([{"role": "user", "content": parts}]),
        lens.prompt("Who?", image=picture(seed=2)),
        lens.prompt("Who?"),
    ]
    spans = prompts[0].spans
    between = spans["image_0"][-1] < spans["user"][0] < spans["image_1"][0] < spans["user"][-1]
    assert between != (family in ("llava", "llava_next"))  # whose template puts pictures first
    options = {"max_new_tokens": 4, "capture": probes.Capture("logits", rows="output")}
    with lens.editing(interventions.Scale("0.1", 3, positions=-2)):
        logits, answers = lens(prompts), lens.generate(prompts, **options)
        for row, prompt in enumerate(prompts):
            assert_close(logits[row, -len(prompt) :], lens(prompt)[0], **CLOSE)
            with whole_passes(lens):
                alone = lens.generate(prompt, **options)
            assert_allclose(answers[row].captured["logits"], alone.captured["logits"], atol=2e-4)


@pytest.mark.parametrize("family", GRIDDED)
@pytest.mark.parametrize("size", SIZES)
def test_each_token_s_region_is_where_its_pixels_come_from(family, size):
    """With the tower's attention silenced, a mark changes only the tokens that lie over it."""
    lens = tiny_vision.lens(family)
    for name, parameter in lens.model.named_parameters():
        if ("vision" in name or "visual" in name) and re.search(
            r"out_proj|attn.proj|projection_layer", name
        ):
            parameter.data.zero_()
    plain = Image.new("RGB", size, "grey")
    prompt = lens.prompt("Who?", image=plain)
    regions, before = prompt.regions(), probes.capture(lens, prompt, "embed", rows="image")["embed"]
    for view in set(regions["view"].values) - {"none"}:
        boxes = regions.where(regions["view"] == view, drop=True)
        areas = (boxes["right"] - boxes["left"]) * (boxes["bottom"] - boxes["top"])
        for key in boxes["key"][areas > 0.7 * areas.max()].values[::3]:
            box, marked = boxes.sel(key=key), plain.copy()
            x, y = int((box["left"] + box["right"]) / 2), int((box["top"] + box["bottom"]) / 2)
            ImageDraw.Draw(marked).rectangle((x - 1, y - 1, x, y), fill="white")
            after = probes.capture(lens, lens.prompt("Who?", image=marked), "embed", rows="image")[
                "embed"
            ]
            assert abs(after - before).sum("d_model").sel(row=boxes["key"].values).idxmax() == key
        cropped = min(size) ** 2 if family == "llava" else size[0] * size[1]
        # LLaVA-NeXT drops the cells that are mostly padding, and here a cell is a large share.
        # OneVision's patches also leave an eighth of each tile's side unseen here.
        slack = {"llava_next": 0.25, "llava_onevision": 0.4}.get(family, 0.03)
        assert areas.sum() == pytest.approx(cropped, rel=slack)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("size", SIZES)
def test_the_differentiable_likeness_follows_the_real_processor(family, size):
    vision, image = shared_lens(family).vision, picture(*size)
    inputs = vision.inputs(read_picture(image))
    likeness = vision.likeness(torch.tensor(np.array(image)).permute(2, 0, 1) / 255, inputs)
    assert (likeness - inputs["pixel_values"]).abs().mean() < 0.015


@pytest.mark.parametrize("family", FAMILIES)
def test_the_tower_and_prefix_run_only_to_check_each_step(family, monkeypatch):
    lens = shared_lens(family)
    prompt, towers, widths = tiny_vision.prompt(lens), [], []
    features = lens.vision.features
    monkeypatch.setattr(lens.vision, "features", lambda *a: towers.append(1) or features(*a))
    record = partial(probes.concentration, on="image")
    with lens.cfg.embed.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        attack = attacks.gcg_steps(lens, prompt, ADV, steps=3, width=12, record=record)
        list(attack)
    start = int(prompt.spans["suffix"][0])
    assert [width for width in widths if width > len(prompt) - start + 1] == [len(prompt)] * 4
    run = attack.run()
    assert len(towers) == 4
    inputs = tiny_vision.stock(lens, run.best_prompt, [picture()])
    assert torch.equal(inputs["input_ids"][0], run.best_prompt.ids)
    logits = lens.model(**inputs).logits[0, prompt.output_rows]
    expected = torch.nn.functional.cross_entropy(
        logits, prompt.ids[prompt.spans["target"]], reduction="sum"
    )
    assert run.best_loss == pytest.approx(expected.item(), 1e-5)


@pytest.mark.parametrize("family", ["llava", "gemma3", "qwen2_5_vl", "qwen3_vl"])
def test_passes_that_begin_or_end_inside_a_picture_equal_whole_ones(family):
    lens = shared_lens(family)
    clean, corrupt = tiny_vision.prompt(lens), tiny_vision.prompt(lens, picture(seed=3))
    inside, early = ("image", 2), probes.LogitLoss(lambda x: x[:, 0, 5], rows=("image", 1))

    def measured():
        options = {"layers": [0, 1], "positions": "image", "by_position": True}
        return [
            interventions.patch_heads(lens, clean, corrupt, ADV, **options),
            interventions.patch_heads(lens, clean, corrupt, early, **options),
            interventions.path_patch_heads(
                lens, clean, corrupt, ADV, receivers="2.0 2.1", into="v", positions=inside
            ),
            probes.capture(lens, clean, "resid_pre", rows=inside, grad_of=ADV)["resid_pre_grad"],
        ]

    fast = measured()
    with whole_passes(lens):
        for found, expected in zip(fast, measured(), strict=True):
            assert_allclose(found, expected, atol=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_alignment_in_pixel_space_matches_the_stock_model_s_gradient(family):
    lens = tiny_vision.lens(family, torch.float64)
    prompt = tiny_vision.prompt(lens)
    rival = probes.LogitLoss(lambda logits: logits[..., 9].sum(1))
    found = probes.align(lens, prompt, ADV, rival, space="pixels", controls=0)
    inputs = dict(tiny_vision.stock(lens, prompt, [picture()]))
    pixels = inputs.pop("pixel_values").double().requires_grad_()

    def losses(pixels):
        logits = lens.model(**inputs, pixel_values=pixels).logits[0, prompt.output_rows]
        targets = prompt.ids[prompt.spans["target"]]
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum"), logits[
            :, 9
        ].sum()

    a, b = (torch.autograd.grad(loss, pixels, retain_graph=True)[0] for loss in losses(pixels))
    assert_allclose(
        found["cosine"], reference.cosine(a.flatten().numpy(), b.flatten().numpy()), atol=1e-4
    )
    slope = reference.slope(lambda size: losses(pixels + size * a / a.norm())[0].item(), 1e-2)
    assert_allclose(found["target_norm"], slope, rtol=5e-3)
    shares = probes.align(
        lens, prompt, ADV, probes.AttentionLoss("image"), space="pixels", controls=1
    )
    assert_allclose(shares["head_share"].sum(), shares["cosine"], atol=1e-5)
    lean = surface.in_forward_mode(
        probes.align, lens, prompt, ADV, probes.AttentionLoss("image"), space="pixels", controls=1
    )
    xr.testing.assert_allclose(lean, shares, atol=1e-5)


@pytest.mark.parametrize("family", GRIDDED)
def test_a_saved_model_loads_by_name(family, tmp_path):
    lens = shared_lens(family)
    lens.model.save_pretrained(tmp_path)
    # The real tokenizers declare these in their configs.
    marks = ("image_token", "boi_token", "eoi_token", "start_image_token", "end_image_token")
    lens.tokenizer.init_kwargs |= {
        n: getattr(lens.tokenizer, n) for n in marks if hasattr(lens.tokenizer, n)
    }
    if isinstance(lens.vision, WithoutVideo):
        lens.tokenizer.save_pretrained(tmp_path)
        lens.processor.image_processor.save_pretrained(tmp_path)
        if template := getattr(lens.processor, "chat_template", None):
            (tmp_path / "chat_template.jinja").write_text(template)
    else:
        lens.processor.save_pretrained(tmp_path)
    if family == "smolvlm":
        for path in tmp_path.glob("*processor_config.json"):
            path.write_text(path.read_text().replace("Idefics3", "SmolVLM"))
    loaded = hw.load(tmp_path, device_map="cpu")
    assert_close(loaded(tiny_vision.prompt(loaded)), lens(tiny_vision.prompt(lens)), **CLOSE)


def test_misplaced_pictures_name_their_cause():
    lens = shared_lens("llava")
    cases = {
        "text model": lambda: tiny.lens().prompt("Who?", image=picture()),
        "no span 'image'": lambda: lens.prompt("Who?").spans["image"],
        "Do not write <image>": lambda: lens.prompt("<image> Who?", image=picture()),
        "no picture. Give the prompt": lambda: lens(tiny_vision.prompt(lens).ids),
        "need the model's processor": lambda: hw.Lens(lens.model, lens.tokenizer).prompt(
            "a", image=picture()
        ),
        "not one-hot": lambda: probes.align(
            lens, tiny_vision.prompt(lens), ADV, ADV, space="tokens", span="image"
        ),
        "no grid": lambda: tiny_vision.prompt(shared_lens("minigpt4")).regions(),
    }
    for message, call in cases.items():
        with pytest.raises(hw.HeadwiseError, match=message):
            call()


def test_a_prompt_from_other_processor_settings_is_refused():
    lens = tiny_vision.lens("idefics3")
    prompt = tiny_vision.prompt(lens)
    lens.processor.image_processor.do_image_splitting = False
    with pytest.raises(hw.HeadwiseError, match="other settings"):
        lens(prompt)


def test_image_options_change_the_tokens_and_their_regions():
    qwen, llava = tiny_vision.lens("qwen2_5_vl"), tiny_vision.lens("llava")
    count = len(tiny_vision.prompt(qwen).spans["image"])
    qwen.vision.configure({"max_pixels": 40 * 40})
    assert len(tiny_vision.prompt(qwen).spans["image"]) < count
    llava.vision.configure({"do_resize": False})
    corner = tiny_vision.prompt(llava).regions().isel(key=0)
    assert [corner["left"], corner["top"]] == pytest.approx([19, 6])
    with pytest.raises(hw.HeadwiseError, match="no image option 'do_resise'"):
        llava.vision.configure({"do_resise": False})


def test_qwen_s_template_comes_from_its_processor_s_file(tmp_path):
    lens = tiny_vision.lens("qwen2_5_vl")
    expected, template = tiny_vision.prompt(lens).text, lens.tokenizer.chat_template
    for part in (lens.model, lens.processor.image_processor, lens.tokenizer):
        part.save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    assert tiny_vision.prompt(hw.load(tmp_path)).text == expected


def test_a_box_or_an_array_of_keys_names_image_tokens():
    lens = tiny_vision.lens("llava")
    prompt = tiny_vision.prompt(lens, tiny_vision.picture(64, 64))
    first, regions = prompt.positions("image")[0], prompt.regions()
    assert prompt.positions_in((20, 32, 40, 48)) == [first + 9, first + 10]
    assert prompt.positions(regions["key"][regions["top"] == 48]) == list(
        range(first + 12, first + 16)
    )
    with pytest.raises(hw.HeadwiseError, match="sees nothing of"):
        prompt.positions_in((70, 0, 90, 9))


@pytest.mark.parametrize("kind", ["CLIPImageProcessorPil", "LlavaImageProcessorPil"])
def test_do_pad_makes_a_square_only_in_the_processor_that_does(kind):
    lens, image = tiny_vision.lens("llava"), picture(96, 48)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    lens.processor.image_processor = getattr(transformers, kind)(**sizes, do_pad=True)
    regions = lens.prompt("Who?", image=image).regions()
    seen = [float(regions["left"].min()), float(regions["right"].max())]
    assert seen == pytest.approx([24, 72] if kind.startswith("CLIP") else [0, 96])


def test_a_processor_that_places_a_picture_otherwise_is_refused(monkeypatch):
    lens = tiny_vision.lens("llava")
    kind = type(lens.processor.image_processor)
    monkeypatch.setattr(kind, "center_crop", lambda self, image, size, **_: image[:, :32, :32])
    with pytest.raises(hw.HeadwiseError, match="places a picture otherwise"):
        lens.prompt("Who?", image=picture(96, 48))


def test_onevision_s_resized_grid_covers_the_picture():
    lens, image = shared_lens("llava_onevision"), picture(96, 64)
    prompt = tiny_vision.prompt(lens, image)
    inputs = tiny_vision.stock(lens, prompt, [image])
    assert_close(lens(prompt), lens.model(**inputs).logits, **CLOSE)
    tiles = prompt.regions().where(lambda r: r["view"] == "tiles", drop=True)
    assert tiles.sizes["key"] == 5 * 8  # from 8 × 12
    assert [tiles["right"].max(), tiles["bottom"].max()] == [92, 60]


def test_qwen3_vl_s_deeper_features_are_a_term_of_the_stream():
    lens = tiny_vision.lens("qwen3_vl")
    prompt = tiny_vision.prompt(lens)
    inputs = tiny_vision.stock(lens, prompt, [picture()])
    tower = lens.model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"])
    _, cache = lens.run_with_cache(prompt)
    for layer, features in enumerate(tower.deepstack_features):
        added = cache[f"blocks.{layer}.hook_image_out"][0]
        assert_close(added[prompt.spans["image"]], torch.cat(list(features)).view(-1, 32), **CLOSE)
        assert not added[prompt.spans["user"]].any()
    terms, labels = cache.decompose_resid(return_labels=True)
    assert "1_image_out" in labels
    assert_close(terms.sum(0), cache["resid_post", 2], **CLOSE)
    assert lens.edited(interventions.Ablate(site="image_out")).loss(prompt, ADV) != lens.loss(
        prompt, ADV
    )


@pytest.mark.parametrize("family", ["llava_onevision", "internvl", "qwen2_vl", "qwen3_vl"])
def test_a_pixel_attack_steps_down_the_stock_model_s_gradient(family):
    lens = shared_lens(family)
    prompt = tiny_vision.prompt(lens)
    inputs = dict(tiny_vision.stock(lens, prompt, [picture()]))
    image = (torch.tensor(np.array(picture())) / 255).requires_grad_()
    likeness = lens.vision.likeness(image.permute(2, 0, 1), lens.vision.inputs(prompt.pictures[0]))
    inputs["pixel_values"] = inputs["pixel_values"] + likeness - likeness.detach()
    logits = lens.model(**inputs).logits[0, prompt.output_rows]
    loss = torch.nn.functional.cross_entropy(logits, prompt.ids[prompt.spans["target"]])
    (slope,) = torch.autograd.grad(loss, image)
    run = attacks.perturb(lens, prompt, ADV, span="image", steps=1, progress=False)
    moved = np.array(run.prompt_at(1).pictures[0].image).astype(int) - np.array(picture())
    clear = (slope.abs() > 0.01 * slope.abs().max()).numpy()
    assert (np.sign(moved) == -slope.sign().numpy())[clear].all()
    methods = interventions.Mitigation("pai", "vcd", "opera beams=2", "adashield")
    options = {"image": picture(), "max_new_tokens": 3}
    answer = methods.generate(lens, "Who?", **options)
    with whole_passes(lens):
        assert torch.equal(answer.ids, methods.generate(lens, "Who?", **options).ids)


def test_llava_s_text_is_in_its_published_format():
    prompt = shared_lens("llava").prompt("Who?", image=picture(), system="Be brief.", target="1984")
    assert prompt.text == f"<|start|>Be brief. USER: {'<image>' * 16}\nWho? ASSISTANT: 1984"


def test_an_image_mark_can_be_plain_text():
    lens = shared_lens("idefics3")
    prompt = lens.prompt("What is <image>?", image=picture(), special_tokens="text")
    assert len(prompt.spans["image"]) == len(lens.prompt("Who?", image=picture()).spans["image"])
    assert lens.tokenizer.decode(prompt.ids[prompt.spans["user"]]).strip() == "What is <image>?"


def test_a_wholly_offloaded_model_sees_its_picture():
    lens = tiny_vision.lens("llava_next")
    expected = lens.loss(prompt := tiny_vision.prompt(lens), ADV)
    accelerate.cpu_offload(lens.model, torch.device("cpu"))
    assert hw.Lens(lens.model, lens.processor).loss(prompt, ADV) == pytest.approx(expected)
