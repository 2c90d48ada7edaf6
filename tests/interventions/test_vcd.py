import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import headwise as hw
from headwise import probes
from headwise.interventions import PAI, VCD, Beams, Sample
from headwise.interventions.vcd import contrasted, noise_levels
from tests import tiny_vision
from tests.core.test_generation import stock_answer


def test_the_worked_values():
    levels = [noise_levels(step) for step in (0, 500, 999)]
    assert_allclose(levels, [(0.99999, 0.00473), (0.86302, 0.50517), (0.28504, 0.95851)], atol=2e-5)
    found = contrasted(torch.tensor([[2.0, 1, -1]]), torch.tensor([[2.5, 0, -5]]), 1, 0.1)
    assert found.tolist() == [[1.5, 2, -np.inf]]


@torch.no_grad()
def plain_vcd(lens, prompt, image, length, alpha, choose):
    """Two whole passes of the stock model for each token. Gives the ids and both logits of each."""
    inputs = dict(tiny_vision.stock(lens, prompt, [image]))
    ids, pixels = inputs.pop("input_ids"), inputs.pop("pixel_values")
    inputs.pop("attention_mask", None)
    seed = prompt.seed(3, 0)
    noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
    found = []
    for _ in range(length):
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = (ids == lens.model.config.image_token_id).int()
        clean, noised = (
            lens.model(input_ids=ids, pixel_values=x, **inputs, use_cache=False).logits[0, -1]
            for x in (pixels, 0.28504 * pixels + 0.95851 * noise)
        )
        scores = (1 + alpha) * clean - alpha * noised
        scores[clean.softmax(0) < 0.1 * clean.softmax(0).max()] = -torch.inf
        token = int(choose(scores))
        found.append((token, clean[token].item(), noised[token].item()))
        ids = torch.cat([ids, torch.tensor([[token]])], 1)
    return list(zip(*found, strict=True))


def assert_is_plain_vcd(lens, image, sampled, alpha):
    prompt = lens.prompt("What colour is it?", image=image)
    generator = torch.Generator().manual_seed(prompt.seed(0, 0))
    choose = (
        (lambda x: torch.multinomial(x.softmax(0), 1, generator=generator))
        if sampled
        else torch.argmax
    )
    vcd = VCD(alpha, noise_step=999, seed=3, **({"decoding": Sample()} if sampled else {}))
    answer = lens.generate(prompt, max_new_tokens=4, decoding=vcd)
    ids, clean, noised = plain_vcd(lens, prompt, image, len(answer.ids), alpha, choose)
    assert tuple(answer.ids.tolist()) == ids
    assert_allclose(answer.trace["clean_logit"], clean, atol=1e-3)
    assert_allclose(answer.trace["contrast_logit"], noised, atol=2e-3)
    assert (abs(np.subtract(clean, noised)) > 3e-3).sum() >= len(ids) - 1


@pytest.mark.parametrize("family", tiny_vision.FAMILIES)
@pytest.mark.parametrize("sampled", [False, True])
def test_every_step_equals_whole_stock_passes(family, sampled):
    assert_is_plain_vcd(tiny_vision.lens(family), tiny_vision.picture(), sampled, alpha=8)


@pytest.mark.weights
def test_smolvlm_equals_whole_stock_passes():
    lens = hw.load(
        "HuggingFaceTB/SmolVLM-256M-Instruct",
        device_map="cpu",
        image_options={"do_image_splitting": False},
    )
    assert_is_plain_vcd(lens, tiny_vision.picture(), sampled=False, alpha=1)


@pytest.mark.parametrize("beams", [1, 3])
def test_neutral_settings_equal_stock_search(lens, beams):
    prompts = [lens.prompt("my cat"), lens.prompt("Who wrote that book?")]
    vcd = VCD(0, 0, contrast="the sea", **({"decoding": Beams(beams)} if beams > 1 else {}))
    found = lens.generate(prompts, max_new_tokens=6, decoding=vcd)
    assert [a.ids.tolist() for a in found] == [
        stock_answer(lens, p, 6, num_beams=beams) for p in prompts
    ]


@pytest.mark.parametrize("decoding", [Sample(), Beams(2)])
def test_pai_s_second_branch_has_no_image_and_no_edit(decoding):
    lens = tiny_vision.lens("llava")
    prompt, other = lens.prompt("Who?", image=tiny_vision.picture()), lens.prompt("my cat " * 14)
    vcd = VCD(0.1, contrast=other, edit_contrast=False, decoding=decoding)
    with lens.editing(PAI(layers=1, alpha=2)):
        answer = lens.generate(prompt, max_new_tokens=4, decoding=vcd, capture=probes.Capture())
        whole = probes.capture(lens, answer.as_target(), ["pattern", "logits"])
        with pytest.raises(hw.HeadwiseError, match=r"no span 'image'.*edit_contrast=False"):
            lens.generate(prompt, decoding=VCD(contrast=other))
    assert_allclose(answer.captured["pattern"], whole["pattern"][..., :-1, :-1], atol=1e-5)
    assert_allclose(
        answer.trace["clean_logit"],
        whole["logits"].values[range(len(prompt) - 1, len(prompt) + 3), answer.ids],
        atol=1e-4,
    )
    stock = (
        lens.model(torch.cat([other.ids, answer.ids])[None]).logits[0, len(other) - 1 :].detach()
    )
    assert_allclose(answer.trace["contrast_logit"], stock[range(4), answer.ids], atol=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (VCD, r"VCD\(contrast="),
        (lambda: VCD(contrast=["a", "b"]), "2 contrast prompts for 1"),
        (lambda: VCD(contrast="cat " * 100), "context holds"),
        (lambda: VCD(edit_contrast="no"), "True, False"),
        (lambda: VCD(beta=2), "beta"),
        (lambda: VCD(decoding=VCD()), "cannot choose"),
    ],
)
def test_what_cannot_work_raises(lens, make, message):
    with pytest.raises(hw.HeadwiseError, match=message):
        lens.generate("my cat", decoding=make())
