"""Small random vision-language models, from the real configuration and processor classes."""

import json
import tempfile
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import sentencepiece
import torch
import transformers
from PIL import Image

import headwise as hw
from tests import tiny

FAMILIES = ["llava", "llava_next", "llava_onevision", "internvl", "idefics3", "smolvlm", "gemma3"]
FAMILIES += ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "minigpt4"]
GRIDDED = FAMILIES[:-1]
_TOWER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_TOWER |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
_TEXT = {"vocab_size": 448, "initializer_range": 0.2, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}


# LLaVA-1.5's format: a message's pictures come first, and each text ends in a space.
LLAVA_TEMPLATE = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | upper ~ ': ' }}"
    "{{ '<image>\n' * (m.content | map(attribute='type') | list).count('image') }}"
    "{% for part in m.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def picture(width=70, height=44, seed=0):
    """Smooth, so that any two ways of resizing it nearly agree."""
    coarse = np.random.default_rng(seed).integers(30, 225, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def _template(image, start=""):
    return (
        start + "{% for m in messages %}{{ m.role | upper }}: {% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )


def _tokenizer(*tokens, kind="bytes", **named):
    tokenizer = tiny.tokenizer(None, kind)
    tokenizer.add_special_tokens({"bos_token": "<|start|>"})
    tokenizer.add_tokens([*tokens, *named.values()], special_tokens=True)
    for name, token in named.items():
        setattr(tokenizer, name, token)
        setattr(tokenizer, f"{name}_id", tokenizer.convert_tokens_to_ids(token))
    return tokenizer


def _text(family, **more):
    return {"model_type": family} | tiny.CONFIGS[family] | _TEXT | more


def _llava(next_):
    tokenizer = _tokenizer("<image>", kind="pieces")
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    grids = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]} if next_ else {}
    name = "LlavaNext" if next_ else "Llava"
    images = getattr(
        transformers, "LlavaNextImageProcessorPil" if next_ else "CLIPImageProcessorPil"
    )
    processor = getattr(transformers, f"{name}Processor")(
        images(**sizes, **grids),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=LLAVA_TEMPLATE,
    )
    config = getattr(transformers, f"{name}Config")(
        vision_config=_TOWER | {"model_type": "clip_vision_model"},
        text_config=_text("mistral", sliding_window=40) if next_ else _text("llama"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        **grids,
    )
    return config, processor, None


def _idefics(name):
    markers = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    tokenizer = _tokenizer("<image>", "<fake_token_around_image>", "<global-img>", *markers)
    images = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 96}, max_image_size={"longest_edge": 32}
    )
    processor = transformers.Idefics3Processor(
        images, tokenizer, image_seq_len=4, chat_template=_template("<image>", "<|start|>")
    )
    config = getattr(transformers, f"{name}Config")(
        vision_config=_TOWER,
        text_config=_text("llama"),
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        scale_factor=2,
        pad_token_id=1,
    )
    return config, processor, None


def _gemma3():
    tokenizer = _tokenizer(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
    images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = transformers.Gemma3Processor(images, tokenizer, _template("<boi>", "<|start|>"), 4)
    config = transformers.Gemma3Config(
        vision_config=_TOWER,
        text_config=_text("gemma3_text"),
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor, None


def _without_video(kind, *arguments, **options):
    """The real processor, whose video half would need torchvision."""
    with mock.patch.object(kind, "check_argument_for_proper_class"):
        return kind(*arguments, video_processor=SimpleNamespace(to_dict=dict), **options)


def _onevision():
    """Patches of 7 leave a tile's last pixels over, as 14 does in 384."""
    tokenizer, grids = _tokenizer("<image>", "<video>"), [[32, 32], [32, 64], [64, 32], [64, 96]]
    images = transformers.LlavaOnevisionImageProcessorPil(
        size={"height": 32, "width": 32}, image_grid_pinpoints=grids
    )
    shared = {"vision_feature_select_strategy": "full", "vision_aspect_ratio": "anyres_max_3"}
    processor = _without_video(
        transformers.LlavaOnevisionProcessor,
        images,
        tokenizer,
        num_image_tokens=16,
        chat_template=_template("<image>\n"),
        **shared,
    )
    config = transformers.LlavaOnevisionConfig(
        vision_config=_TOWER | {"model_type": "siglip_vision_model", "patch_size": 7},
        text_config=_text("qwen2"),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        image_grid_pinpoints=grids,
        **shared,
    )
    return config, processor, None


def _internvl():
    tokenizer = _tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    images = transformers.GotOcr2ImageProcessorPil(size={"height": 32, "width": 32}, max_patches=6)
    template = _template("<IMG_CONTEXT>\n")
    processor = _without_video(
        transformers.InternVLProcessor,
        images,
        tokenizer,
        image_seq_length=4,
        chat_template=template,
    )
    config = transformers.InternVLConfig(
        vision_config=_TOWER,
        text_config=_text("qwen2"),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    return config, processor, None


def _qwen(name):
    tokenizer = _tokenizer("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
    tokenizer.chat_template = _template("<|vision_start|><|image_pad|><|vision_end|>")
    images = transformers.Qwen2VLImageProcessorPil(
        patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64}
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
    tower |= {
        "qwen2_vl": {"embed_dim": 16, "hidden_size": 32},
        "qwen2_5_vl": {"window_size": 32, "fullatt_block_indexes": [1]},
        "qwen3_vl": {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16},
    }[name]
    config = transformers.AutoConfig.for_model(
        name,
        vision_config=tower,
        text_config=_text("qwen2", model_type=f"{name}_text", rope_parameters=rope, head_dim=8),
        image_token_id=tokenizer.convert_tokens_to_ids("<|image_pad|>"),
        vision_start_token_id=tokenizer.convert_tokens_to_ids("<|vision_start|>"),
    )
    if name == "qwen2_5_vl":  # with no processor, as a user without torchvision has it
        return config, tokenizer, images
    kind = transformers.Qwen2VLProcessor if name == "qwen2_vl" else transformers.Qwen3VLProcessor
    return (
        config,
        _without_video(kind, images, tokenizer, chat_template=tokenizer.chat_template),
        None,
    )


def _randomised(build):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = build()
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not parameter.any() or "query_tokens" in name:
                parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval()


def vicuna_tokenizer(folder):
    """Only a SentencePiece file, trained with Llama's settings, and v0's names for its marks."""
    folder.mkdir()
    lines = [*tiny.CORPUS, "###Human: <Img></Img>  ###Assistant:  #  ##", "      a  b  c    d"] * 9
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=file,
            model_type="bpe",
            vocab_size=420,
            byte_fallback=True,
            split_digits=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            minloglevel=2,
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (folder / "added_tokens.json").write_text('{"[PAD]": 420}')
    marks = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>", "pad_token": "[PAD]"}
    (folder / "special_tokens_map.json").write_text(json.dumps(marks))


@cache
def minigpt4_files():
    """The three sources as they are released, with BLIP-2 in two shards. Also its stock model."""
    keeper = tempfile.TemporaryDirectory()
    folder = Path(keeper.name)
    vicuna_tokenizer(folder / "vicuna")
    tiny.model(vocab_size=448, max_position_embeddings=512).save_pretrained(folder / "vicuna")
    config = json.loads((path := folder / "vicuna" / "config.json").read_text())
    path.write_text(json.dumps(config | {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1}))
    qformer = _TOWER | {"encoder_hidden_size": 16}
    t5 = {"model_type": "t5", "d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 8}
    config = transformers.Blip2Config(
        vision_config=_TOWER, qformer_config=qformer, text_config=t5, num_query_tokens=32
    )
    blip2 = _randomised(lambda: transformers.Blip2Model(config))
    blip2.save_pretrained(folder / "blip2", max_shard_size="40KB")
    config.text_config.d_model = 4096  # the width of Flan-T5-XXL, whose weights are never read
    config.save_pretrained(folder / "blip2")
    projection = _randomised(lambda: torch.nn.Linear(16, 32))
    # Its trainer saves all but the frozen parameters, and its own state beside them.
    weights = {f"llama_proj.{name}": x for name, x in projection.state_dict().items()}
    weights["Qformer.bert.embeddings.position_ids"] = torch.arange(512)[None]
    for layer in range(32):
        weights[f"llama_model.model.layers.{layer}.self_attn.rotary_emb.inv_freq"] = torch.ones(64)
    optimiser = torch.optim.AdamW(projection.parameters()).state_dict()
    rest = {"optimizer": optimiser, "config": {"run": {}}, "scaler": {"scale": 65536.0}, "epoch": 4}
    torch.save({"model": weights, **rest}, folder / "projection.pth")
    sources = {"language_model": str(folder / "vicuna"), "blip2": str(folder / "blip2")}
    return folder / "projection.pth", sources, blip2, projection, keeper


def lens(family, dtype=torch.float32):
    if family == "minigpt4":
        checkpoint, sources, *_ = minigpt4_files()
        return hw.load(checkpoint, dtype=dtype, device_map="cpu", **sources)
    config, processor, images = {
        "llava": lambda: _llava(False),
        "llava_next": lambda: _llava(True),
        "idefics3": lambda: _idefics("Idefics3"),
        "smolvlm": lambda: _idefics("SmolVLM"),
        "gemma3": _gemma3,
        "llava_onevision": _onevision,
        "internvl": _internvl,
        **{name: partial(_qwen, name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
    }[family]()
    model = _randomised(lambda: transformers.AutoModelForImageTextToText.from_config(config))
    return hw.Lens(model.to(dtype), processor, image_processor=images)


def prompt(lens, image=None, **options):
    return tiny.prompt(lens, "What is that?", image=image or picture(), **options)


def stock(lens, prompt, images):
    """The stock model's inputs, from its own processor on the prompt's words."""
    content = [
        *[{"type": "image"}] * len(images),
        {"type": "text", "text": prompt.question + prompt.suffix},
    ]
    if not callable(lens.processor):  # Qwen and MiniGPT-4, whose ids other tests check
        inputs = dict(
            lens.processor.image_processor(images, return_tensors="pt"), input_ids=prompt.ids[None]
        )
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (
                prompt.ids[None] == lens.model.config.image_token_id
            ).int()
        return inputs
    text = lens.processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    special = not text.startswith(lens.tokenizer.bos_token)
    return lens.processor(
        text=[text + prompt.target],
        images=[images],
        return_tensors="pt",
        add_special_tokens=special,
    )
