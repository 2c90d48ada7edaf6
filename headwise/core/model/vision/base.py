"""What the vision-language families have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import AutoProcessor, PreTrainedModel

from headwise.core.batch import Batch
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.records.digests import digest
from headwise.records.errors import HeadwiseError, require_choice
from headwise.records.picture import Picture, Region

# Those that decide what the tower sees. Others come and go between versions of transformers.
_SETTINGS = (
    "do_resize",
    "size",
    "resample",
    "do_center_crop",
    "crop_size",
    "do_pad",
    "do_image_splitting",
    "max_image_size",
    "image_grid_pinpoints",
    "patch_size",
    "merge_size",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
)
PictureInputs = Mapping[str, Any]
"""The image processor's output for one picture."""
Features = Float[Tensor, "token d_model"]
Seen = dict[Picture, Features]


class Vision(ABC):
    """The user's processor and vision tower do the work. A subclass declares where things go."""

    feature_inputs: tuple[str, ...] = ()
    """What `get_image_features` needs beside the pixels."""
    processor_options: Mapping[str, Any] = {}
    bidirectional = False
    """Whether a picture's tokens see each other both ways, so that no pass may split them."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.config, self.processor = model, model.config, processor
        self.token_id: int = self.config.image_token_id

    @property
    def image_processor(self) -> Any:
        if getattr(self.processor, "image_processor", None) is None:
            raise HeadwiseError("Images need the model's processor: hw.Lens(model, processor).")
        return self.processor.image_processor

    @staticmethod
    def load_processor(name: str, config: Any, **hub: Any) -> Any:
        return AutoProcessor.from_pretrained(name, **hub)

    @property
    def settings(self) -> str:
        present = json.loads(self.image_processor.to_json_string())
        return digest({name: value for name in _SETTINGS if (value := present.get(name))})

    def configure(self, options: Mapping[str, Any]) -> None:
        processor, changes = self.image_processor, dict(options)
        present = json.loads(processor.to_json_string())
        for name, value in options.items():
            require_choice(
                "image option", name, {*present, *processor.valid_kwargs.__annotations__}
            )
            if isinstance(value, dict) and value.keys() <= present.get(name, {}).keys():
                changes[name] = present[name] | value
        vars(processor).update(vars(type(processor).from_dict(present | changes)))

    @property
    def placeholder(self) -> str:
        """What the chat template writes for a picture."""
        return str(getattr(self.processor.image_token, "content", self.processor.image_token))

    @abstractmethod
    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        """The views of a picture, in the order of `pixel_values`."""

    @abstractmethod
    def regions(self, size: Size, inputs: PictureInputs) -> Sequence[Region | None] | None:
        """In the order of the tokens."""

    def tile(self, inputs: PictureInputs) -> Size | None:
        height, width = inputs["pixel_values"].shape[-2:]
        return width, height

    def arranged(self, tiles: Float[Tensor, "tile 3 y x"], inputs: PictureInputs) -> Tensor:
        """Tiles in the layout of `pixel_values`."""
        return tiles.reshape(inputs["pixel_values"].shape)

    def expansion(self, inputs: PictureInputs) -> str:
        """The text that takes the placeholder's place."""
        return str(self.processor.replace_image_token(inputs, 0))

    def pass_inputs(self, batch: Batch, start: int) -> dict[str, Tensor]:
        """Arguments that the model needs, beside ids, for the columns from `start` on."""
        return {}

    def stock_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """What the stock model needs beside ids, for one prompt with one picture."""
        inputs = self.inputs(batch.prompts[0].pictures[0])
        return {name: inputs[name] for name in ("pixel_values", *self.feature_inputs)}

    def inputs(self, picture: Picture) -> PictureInputs:
        try:
            found: PictureInputs = self.image_processor(
                [picture.image], return_tensors="pt", **self.processor_options
            )
        except ValueError as error:
            raise HeadwiseError(f"The model's processor refuses this picture: {error}") from error
        if picture.noise is None:
            return found
        (signal, spread, seed), pixels = picture.noise, found["pixel_values"]
        noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
        return {**found, "pixel_values": signal * pixels + spread * noise}

    def prepared(self, picture: Picture) -> tuple[Picture, str]:
        """The picture with its tokens counted and placed, and the text that stands for it."""
        inputs = self.inputs(picture)
        text, regions = self.expansion(inputs), self.regions(picture.size, inputs)
        count = text.count(self.processor.tokenizer.convert_ids_to_tokens(self.token_id))
        if regions is not None and len(regions) != count:
            raise HeadwiseError(
                f"This processor makes {count} tokens of the picture, where the model's config "
                f"implies {len(regions)}. They do not belong together, or a setting is unsupported."
            )
        placed = None if regions is None else tuple(regions)
        return replace(picture, n_tokens=count, settings=self.settings, regions=placed), text

    def last_tile(self, inputs: PictureInputs) -> PictureInputs:
        """The least that the tower can run on to give a picture's last tokens."""
        return inputs

    def features(self, picture: Picture, inputs: PictureInputs | None = None) -> Features:
        if picture.settings != self.settings:
            raise HeadwiseError(
                "This prompt's picture was prepared under other settings of the image processor. "
                "Load the model with those, or build the prompt again with this Lens."
            )
        inputs, model = inputs or self.inputs(picture), self.model
        more = {name: inputs[name].to(model.device) for name in self.feature_inputs}
        found = self._encoded(inputs["pixel_values"].to(model.device, model.dtype), **more)
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in found])

    def _encoded(self, pixels: Tensor, **more: Tensor) -> Sequence[Tensor]:
        found = self.model.model.get_image_features(pixel_values=pixels, return_dict=True, **more)
        return list(found.pooler_output)

    def unfused_bytes(self, inputs: PictureInputs) -> int:
        """Roughly what a second derivative through the tower stores: its attention weights."""
        config, pixels = self.config.vision_config, inputs["pixel_values"]
        tile = self.tile(inputs)
        per_tile = len(pixels) if tile is None else tile[0] * tile[1] // config.patch_size**2
        tiles = 1 if tile is None else pixels.numel() // (3 * tile[0] * tile[1])
        layers = getattr(config, "num_hidden_layers", None) or config.depth
        heads = getattr(config, "num_attention_heads", None) or config.num_heads
        return int(16 * tiles * layers * heads * per_tile**2)

    def likeness(self, image: Float[Tensor, "3 height width"], inputs: PictureInputs) -> Tensor:
        """`pixel_values` as a differentiable function of pixels between 0 and 1."""
        size, processor = (image.shape[2], image.shape[1]), self.image_processor
        tiles = torch.cat([c.tiles(image, self.tile(inputs)) for c in self.canvases(size, inputs)])
        tiles = tiles * 255 * (processor.rescale_factor if processor.do_rescale else 1)
        if processor.do_normalize:
            mean, spread = (
                torch.tensor(x).reshape(-1, 1, 1)
                for x in (processor.image_mean, processor.image_std)
            )
            tiles = (tiles - mean) / spread
        return self.arranged(tiles, inputs)


def image_mask(batch: Batch) -> Tensor:
    """Which columns hold a picture's tokens, [prompt, column]."""
    return batch.columns_at(lambda p: p.positions("image") if p.pictures else ())


def required(vision: Vision | None, model: PreTrainedModel) -> Vision:
    if vision is None:
        name = model.name_or_path or type(model).__name__
        raise HeadwiseError(f"{name} is a text model, and takes no image.")
    return vision
