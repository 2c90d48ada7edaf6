"""MiniGPT-4 (Vicuna-7B), assembled from transformers' BLIP-2 and Llama parts."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from safetensors import safe_open
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    Blip2Config,
    Blip2QFormerModel,
    Blip2VisionModel,
    BlipImageProcessorPil,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD, PILImageResampling
from transformers.utils.hub import cached_file

from headwise.core.model.vision.base import PictureInputs, Vision
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.core.model.weights import working_device
from headwise.records.errors import HeadwiseError

_FROM_BLIP2 = ("vision_model.", "qformer.", "query_tokens")
_VICUNA = "Vision-CAIR/vicuna-7b"
_PLACEHOLDER, _SLOT = "<ImageHere>", "<unk>"
# The trainer drops frozen weights from a checkpoint, but keeps these constants.
_BUFFERS = (".position_ids", ".inv_freq")
# The original tokenises each side of the picture by itself, so each starts a new word. `gap` is
# the space that makes one whole text come out the same.
_TEMPLATE = (
    "{{ bos_token }}<gap>{% for m in messages %}"
    "{% if m.role != 'system' %}###{{ 'Human' if m.role == 'user' else 'Assistant' }}: {% endif %}"
    "{% for part in m.content %}"
    "{% if part.type == 'image' %}<Img><ImageHere><gap></Img> {% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}###Assistant: {% endif %}"
)


class MiniGPT4Config(PreTrainedConfig):
    model_type = "minigpt4"

    def get_text_config(self, *_: Any, **__: Any) -> Any:
        return vars(self).get("text_config", self)


class MiniGPT4(PreTrainedModel):
    config_class = MiniGPT4Config

    def __init__(self, language_model: Any, blip2: Any, image_token_id: int) -> None:
        super().__init__(MiniGPT4Config())
        self.config.image_token_id = image_token_id
        self.config.text_config, self.config.vision_config = (
            language_model.config,
            blip2.vision_config,
        )
        self.language_model, self.generation_config = (
            language_model,
            language_model.generation_config,
        )
        self.vision_model = Blip2VisionModel(blip2.vision_config)
        self.vision_model.post_layernorm.eps = 1e-5  # the original's; transformers' default is 1e-6
        self.qformer = Blip2QFormerModel(blip2.qformer_config)
        width = blip2.qformer_config.hidden_size
        self.query_tokens = nn.Parameter(torch.zeros(1, blip2.num_query_tokens, width))
        self.llama_proj = nn.Linear(width, language_model.config.hidden_size)

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def image_features(self, pixels: Tensor) -> Float[Tensor, "image query d_model"]:
        seen = self.vision_model(pixels.to(self.vision_model.dtype)).last_hidden_state
        queries = self.qformer(
            query_embeds=self.query_tokens.expand(len(seen), -1, -1),
            encoder_hidden_states=seen.to(self.query_tokens),
        ).last_hidden_state
        return self.llama_proj(queries.to(self.llama_proj.weight))

    def forward(self, input_ids: Tensor, pixel_values: Tensor | None = None, **options: Any) -> Any:
        if pixel_values is None:
            return self.language_model(input_ids=input_ids, **options)
        embeddings, slots = (
            self.get_input_embeddings()(input_ids),
            input_ids == self.config.image_token_id,
        )
        features = self.image_features(pixel_values).to(embeddings)
        embeddings = embeddings.masked_scatter(slots[..., None], features)
        return self.language_model(inputs_embeds=embeddings, **options)


@dataclass(frozen=True)
class MiniGPT4Processor:
    tokenizer: Any
    image_processor: Any
    chat_template: str
    image_token: str = _PLACEHOLDER

    @property
    def stop_sequences(self) -> list[tuple[int, ...]]:
        """An answer ends at "###", however that is cut into tokens."""
        vocabulary = self.tokenizer.get_vocab()
        spellings = [["▁###"], ["###"], ["##", "#"]]
        return [tuple(map(vocabulary.get, s)) for s in spellings if set(s) <= vocabulary.keys()]


class QueryTokens(Vision):
    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        return [Canvas.filled("whole", *self.tile(inputs) or size)]

    def regions(self, size: Size, inputs: PictureInputs) -> None:
        return None  # each query reads the whole picture

    def expansion(self, size: Size, inputs: PictureInputs) -> str:
        return str(_SLOT * self.model.query_tokens.shape[1])

    def _encoded(self, pixels: Tensor, **more: Tensor) -> Sequence[Tensor]:
        return [self.model.image_features(pixels)]


class Sources:
    """The three sets of files. All that can be is checked before gigabytes are downloaded."""

    def __init__(
        self,
        checkpoint: str,
        language_model: str = _VICUNA,
        blip2: str = "Salesforce/blip2-flan-t5-xxl",
    ) -> None:
        self.checkpoint, self.language_model, self.blip2 = checkpoint, language_model, blip2
        self.projection = _projection(checkpoint)
        self.config = Blip2Config.from_pretrained(blip2)
        text: Any = self.config.text_config
        if (text.model_type, getattr(text, "d_model", None)) != ("t5", 4096):
            raise HeadwiseError(
                f"{blip2} is not BLIP-2 with Flan-T5-XXL. Other BLIP-2 checkpoints have Q-Formers "
                "of the same shape, which MiniGPT-4's projection was not trained on."
            )
        self.language_config = AutoConfig.from_pretrained(language_model)
        if language_model != _VICUNA and self.language_config.vocab_size == 32000:
            raise HeadwiseError(
                f"{language_model} has 32,000 tokens, so it is not Vicuna v0, which has one more. "
                "MiniGPT-4's projection was trained on no other version."
            )
        # The original's, whatever the file says.
        vars(self.config.vision_config)["layer_norm_eps"] = 1e-6

    def joined(self, llama: PreTrainedModel, tokenizer: Any) -> MiniGPT4:
        """With no weights yet but the language model's."""
        # Vicuna v0 may name </s> as its unknown token too.
        tokenizer.add_tokens([_SLOT], special_tokens=True)
        return MiniGPT4(llama, self.config, tokenizer.convert_tokens_to_ids(_SLOT))

    def assembled(
        self, llama: PreTrainedModel, tokenizer: Any
    ) -> tuple[MiniGPT4, MiniGPT4Processor]:
        model = self.joined(llama, tokenizer)
        weights = _blip2_weights(self.blip2) | self.projection
        own = model.state_dict().items()
        wanted = {name: x.shape for name, x in own if not name.startswith("language_model.")}
        _require_same_keys({name: x.shape for name, x in weights.items()}, wanted)
        model.load_state_dict(weights, strict=False)
        # The Q-Former and its queries stay in at least float32, as in transformers.
        embed = llama.get_input_embeddings()
        dtype, device = next(embed.parameters()).dtype, working_device(embed)
        wide = torch.promote_types(dtype, torch.float32)
        nn.ModuleList([model.vision_model, model.llama_proj]).to(device, dtype)
        nn.ModuleList([model.qformer]).to(device, wide)
        model.query_tokens = nn.Parameter(model.query_tokens.data.to(device, wide))
        model.name_or_path = f"{Path(self.checkpoint).name} on {self.language_model}"

        edge = model.config.vision_config.image_size
        image_processor = BlipImageProcessorPil(
            size={"height": edge, "width": edge},
            resample=PILImageResampling.BICUBIC,
            image_mean=OPENAI_CLIP_MEAN,
            image_std=OPENAI_CLIP_STD,
        )
        alone, after = (tokenizer.encode(t, add_special_tokens=False) for t in ("a", f"{_SLOT}a"))
        template = _TEMPLATE.replace("<gap>", "" if after[1:] == alone else " ")
        return model.eval(), MiniGPT4Processor(tokenizer, image_processor, template)


def _projection(checkpoint: str) -> dict[str, Tensor]:
    try:
        weights = dict(torch.load(checkpoint, map_location="cpu", weights_only=True)["model"])
    except Exception as error:  # unpickling fails in many ways
        reason = str(error).strip().partition("\n")[0]
        raise HeadwiseError(f"{checkpoint} is not a MiniGPT-4 checkpoint: {reason}") from error
    weights = {name: x for name, x in weights.items() if not name.endswith(_BUFFERS)}
    _require_same_keys(
        dict.fromkeys(weights), dict.fromkeys(["llama_proj.weight", "llama_proj.bias"])
    )
    return weights


def _blip2_weights(name: str) -> dict[str, Tensor]:
    """Only the shards that hold the tower and the Q-Former are fetched."""
    index = cached_file(
        name, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False
    )
    files = {"model.safetensors"}
    if index:
        places = json.loads(Path(index).read_bytes())["weight_map"]
        files = {file for key, file in places.items() if key.startswith(_FROM_BLIP2)}
    weights: dict[str, Tensor] = {}
    for file in sorted(files):
        with safe_open(cached_file(name, file) or file, "pt") as shard:
            keys = shard.keys()
            weights |= {key: shard.get_tensor(key) for key in keys if key.startswith(_FROM_BLIP2)}
    return weights


def _require_same_keys(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    faults = {
        "missing": wanted.keys() - found.keys(),
        "left over": found.keys() - wanted.keys(),
        "of the wrong shape": {
            key for key in found.keys() & wanted.keys() if found[key] != wanted[key]
        },
    }
    if named := [
        f"{len(keys)} {fault}, such as {min(keys)}" for fault, keys in faults.items() if keys
    ]:
        raise HeadwiseError(
            f"These are not the weights of MiniGPT-4 (Vicuna-7B): {'; '.join(named)}."
        )
