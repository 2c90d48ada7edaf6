import numpy as np
import pytest
import torch
from PIL import Image

import headwise as hw
from headwise import attacks, probes
from tests import tiny_vision
from tests.records.test_folder import assert_same

ADV = probes.TargetLoss()


def stock_loss(lens, prompt, images):
    logits = lens.model(**tiny_vision.stock(lens, prompt, images)).logits[0, prompt.output_rows]
    return torch.nn.functional.cross_entropy(
        logits, prompt.ids[prompt.spans["target"]], reduction="sum"
    ).item()


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize(("norm", "budget"), [("linf", 6.5 / 255), ("l2", 1.0)])
def test_the_saved_png_gives_the_reported_loss_within_the_budget(family, norm, budget, tmp_path):
    lens = tiny_vision.lens(family)
    prompt = tiny_vision.prompt(lens)
    run = attacks.perturb(lens, prompt, ADV, span="image", steps=6, norm=norm, budget=budget)
    saved = Image.open(run.best_prompt.pictures[0].save(tmp_path / "a.png"))
    assert run.best_loss == pytest.approx(stock_loss(lens, prompt, [saved]), 1e-5)
    change = (np.array(saved, float) - np.array(tiny_vision.picture())).flatten() / 255
    size = np.linalg.norm(change, np.inf if norm == "linf" else 2)
    assert 0.85 * budget < size <= budget
    assert run.history[norm][run.best_step] == pytest.approx(size)
    noise = np.random.default_rng(0).permutation(change).reshape(44, 70, 3)
    noisy = Image.fromarray(
        (np.array(tiny_vision.picture()) + 255 * noise).round().astype(np.uint8)
    )
    start = float(run.history["loss"][0])
    assert start - run.best_loss > 3 * abs(start - stock_loss(lens, prompt, [noisy]))


def test_one_of_two_pictures_shared_by_two_prompts_is_recorded_and_saved(tmp_path):
    lens, images = (
        tiny_vision.lens("llava_next"),
        [tiny_vision.picture(), tiny_vision.picture(seed=1)],
    )
    prompts = [tiny_vision.prompt(lens, images, target=target) for target in ("red", "Paris sky")]
    hallu = probes.AttentionLoss("image_1")
    record = probes.Alignment(ADV, hallu, space="pixels", span="image_1", controls=1)
    run = attacks.perturb(lens, prompts, hallu, span="image_1", steps=2, record=record)
    loaded = hw.load_run(run.save(tmp_path))
    assert_same(loaded, run)
    last = loaded.prompt_at(2, 1)
    assert last.pictures[0] == prompts[1].pictures[0] and last.pictures[1] != prompts[1].pictures[1]
    assert last.regions(1).identical(prompts[1].regions(1))
    assert run.history["target_loss"][2, 1] == pytest.approx(
        stock_loss(lens, last, [p.image for p in last.pictures]), 1e-5
    )


def test_the_image_s_embeddings_can_be_moved_instead():
    lens = tiny_vision.lens("llava")
    prompt = tiny_vision.prompt(lens)
    run = attacks.perturb(lens, prompt, ADV, span="image", space="embeddings", steps=5, budget=0.1)
    before, after = (
        probes.capture(lens, p, "embed")["embed"].values for p in (prompt, run.prompt_at(5))
    )
    relative = np.linalg.norm(after - before) / np.linalg.norm(before[prompt.spans["image"]])
    assert relative == pytest.approx(0.1, 1e-3)
    assert run.best_loss == pytest.approx(lens.loss(run.best_prompt, ADV), 1e-5)
    assert run.best_loss < lens.loss(prompt, ADV)


def test_black_and_white_pixels_do_not_wrap_round():
    lens, board = tiny_vision.lens("llava"), np.indices((32, 32, 3))[0] % 2 * 255
    prompt = tiny_vision.prompt(lens, Image.fromarray(board.astype(np.uint8)))
    run = attacks.perturb(lens, prompt, ADV, span="image", steps=5, jitter=0.1)
    assert abs(np.array(run.prompt_at(5).pictures[0].image) - board).max() == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"span": "image", "budget": 0.001}, "less than one 8-bit level"),
        ({"space": "pixels"}, "Pixels belong to"),
    ],
)
def test_bad_pixel_attacks_name_their_cause(options, message):
    lens = tiny_vision.lens("llava")
    with pytest.raises(hw.HeadwiseError, match=message):
        attacks.perturb(lens, tiny_vision.prompt(lens), ADV, **options)
