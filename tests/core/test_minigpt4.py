import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from sentencepiece import SentencePieceProcessor
from torch.testing import assert_close

import headwise as hw
from headwise import interventions
from tests import tiny_vision


@pytest.mark.parametrize("target", ["The sea", "1984", "日本"])
def test_it_equals_the_parts_joined_as_the_original_joins_them(target):
    _, sources, blip2, projection, _ = tiny_vision.minigpt4_files()
    lens, image = tiny_vision.lens("minigpt4"), tiny_vision.picture()
    prompt = lens.prompt("What is that?", image=image, system="Be brief.", target=target)
    pieces = SentencePieceProcessor(f"{sources['language_model']}/tokenizer.model")
    left = pieces.encode("Be brief.###Human: <Img>", add_bos=True)
    right = pieces.encode("</Img> What is that?###Assistant: ") + pieces.encode(target)
    assert prompt.ids.tolist() == [*left, *[pieces.unk_id()] * 32, *right]

    pixels = np.array(image.resize((32, 32), Image.Resampling.BICUBIC)) / 255
    pixels = (pixels - [0.48145466, 0.4578275, 0.40821073]) / [0.26862954, 0.26130258, 0.27577711]
    blip2.vision_model.post_layernorm.eps = lens.model.vision_model.post_layernorm.eps
    assert blip2.vision_model.post_layernorm.eps == 1e-5
    seen = blip2.vision_model(torch.tensor(pixels).float().permute(2, 0, 1)[None]).last_hidden_state
    queries = blip2.qformer(query_embeds=blip2.query_tokens, encoder_hidden_states=seen)
    llama = lens.model.language_model
    sides = [llama.get_input_embeddings()(torch.tensor([ids])) for ids in (left, right)]
    joined = torch.cat([sides[0], projection(queries.last_hidden_state), sides[1]], 1)
    assert_close(lens(prompt), llama(inputs_embeds=joined).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("decoding", [None, interventions.Beams(2)])
def test_an_answer_ends_at_three_hashes_in_two_tokens(decoding):
    lens = tiny_vision.lens("minigpt4")
    prompt = lens.prompt("Who?")
    script = lens.tokenizer.convert_tokens_to_ids(["#", "▁cat", "##", "#", "▁sea", "▁sea"])

    def forced(logits, positions):
        wanted = torch.tensor(script)[(positions - len(prompt) + 1).clamp(min=0)]
        return logits + 100 * torch.nn.functional.one_hot(wanted, logits.shape[-1])

    with lens.editing(interventions.Apply(site="logits", fn=forced)):
        answer = lens.generate(prompt, max_new_tokens=6, decoding=decoding)
    assert (answer.text, answer.ids.tolist(), answer.stopped) == ("# cat", script[:4], True)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w, _: w.pop("llama_proj.bias"), "1 missing, such as llama_proj.bias"),
        (lambda w, _: w.update({"lora.weight": torch.ones(1)}), "1 left over, such as lora.weight"),
        (lambda w, _: w.update({"llama_proj.weight": torch.ones(32, 9)}), "wrong shape"),
        (lambda w, path: w.update({"llama_proj.bias": Trap(path)}), "not a MiniGPT-4 checkpoint"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_runs_no_code(tmp_path, change, message):
    checkpoint, sources, *_ = tiny_vision.minigpt4_files()
    saved = torch.load(checkpoint, weights_only=True)
    change(saved["model"], tmp_path / "ran")
    torch.save(saved, tmp_path / "other.pth")
    with pytest.raises(hw.HeadwiseError, match=message):
        hw.load(tmp_path / "other.pth", **sources)
    assert not (tmp_path / "ran").exists()


def test_another_blip2_is_refused(tmp_path):
    checkpoint, sources, *_ = tiny_vision.minigpt4_files()
    config = shutil.copytree(sources["blip2"], tmp_path / "xl") / "config.json"
    config.write_text(config.read_text().replace("4096", "2048"))
    with pytest.raises(hw.HeadwiseError, match="not BLIP-2 with Flan-T5-XXL"):
        hw.load(checkpoint, **sources | {"blip2": str(config.parent)})


def test_a_later_vicuna_is_refused(tmp_path):
    checkpoint, sources, *_ = tiny_vision.minigpt4_files()
    transformers.LlamaConfig(vocab_size=32000).save_pretrained(tmp_path)
    with pytest.raises(hw.HeadwiseError, match="not Vicuna v0"):
        hw.load(checkpoint, **sources | {"language_model": str(tmp_path)})
