"""What the vision-language families have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import align_module_device
from jaxtyping import Float
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel, ProcessorMixin

from headwise.core.batch import Batch
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.core.model.weights import working_device
from headwise.records.arguments import as_list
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
    "min_patches",
    "max_patches",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
)
_PROBE_SIDE, _MIDDLE, _TOLERANCE = 512, 0.3, 0.02
_SAVED_WIDTHS = 20  # a layer's norms, q, k, v, output, and three tensors of four widths in its MLP
PictureInputs = Mapping[str, Any]
"""The image processor's output for one picture."""
Features = Float[Tensor, "token depth*d_model"]
"""A picture's embeddings, and beside them what each of the first blocks adds, if any does."""
Regions = Sequence[Region | None]
Seen = dict[Picture, Features]


class Vision(ABC):
    """The user's processor and vision tower do the work. A subclass declares where things go."""

    feature_inputs: tuple[str, ...] = ()
    """What `get_image_features` needs beside the pixels."""
    processor_options: Mapping[str, Any] = {}
    bidirectional = False
    """Whether a picture's tokens see each other both ways, so that no pass may split them."""
    deep = False
    """Whether features also join the stream after some blocks."""
    minds_company = False
    """Whether one of several pictures is prepared otherwise than one alone."""

    def __init__(self, model: Any, processor: Any) -> None:
        self.model, self.config, self.processor = model, model.config, processor
        self.token_id: int = self.config.image_token_id
        self._confirmed: set[object] = set()

    @property
    def image_processor(self) -> Any:
        if getattr(self.processor, "image_processor", None) is None:
            raise HeadwiseError("Images need the model's processor: hw.Lens(model, processor).")
        return self.processor.image_processor

    @classmethod
    def load_processor(cls, name: str, config: Any, **hub: Any) -> Any:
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
    def regions(self, size: Size, inputs: PictureInputs) -> Regions | None:
        """In the order of the tokens."""

    def tile(self, inputs: PictureInputs) -> Size | None:
        height, width = inputs["pixel_values"].shape[-2:]
        return width, height

    def arranged(self, tiles: Float[Tensor, "tile 3 y x"], inputs: PictureInputs) -> Tensor:
        """Tiles in the layout of `pixel_values`."""
        return tiles.reshape(inputs["pixel_values"].shape)

    def expansion(self, size: Size, inputs: PictureInputs) -> str:
        """The text that takes the placeholder's place."""
        return str(self.processor.replace_image_token(inputs, 0))

    def pass_inputs(self, batch: Batch, start: int) -> dict[str, Tensor]:
        """Arguments that the model needs, beside ids, for the columns from `start` on."""
        return {}

    def stock_inputs(self, batch: Batch) -> dict[str, Tensor]:
        """What the stock model needs beside ids, for one prompt with one picture."""
        inputs = self.inputs(batch.prompts[0].pictures[0])
        return {name: inputs[name] for name in ("pixel_values", *self.feature_inputs)}

    def _processed(self, picture: Picture) -> PictureInputs:
        return dict(
            self.image_processor([picture.image], return_tensors="pt", **self.processor_options)
        )

    def inputs(self, picture: Picture) -> PictureInputs:
        try:
            found = self._processed(picture)
        except ValueError as error:
            raise HeadwiseError(f"The model's processor refuses this picture: {error}") from error
        if picture.noise is None:
            return found
        (signal, spread, seed), pixels = picture.noise, found["pixel_values"]
        noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(seed))
        return {**found, "pixel_values": signal * pixels + spread * noise}

    def prepared(self, picture: Picture, among_others: bool = False) -> tuple[Picture, str]:
        """The picture with its tokens counted and placed, and the text that stands for it."""
        picture = replace(picture, among_others=among_others and self.minds_company)
        size, inputs = picture.size, self.inputs(picture)
        text, regions = self.expansion(size, inputs), self.regions(size, inputs)
        self._confirm_geometry(picture)
        count = text.count(self.processor.tokenizer.convert_ids_to_tokens(self.token_id))
        if regions is not None and len(regions) != count:
            raise HeadwiseError(
                f"This processor makes {count} tokens of the picture, where the model's config "
                f"implies {len(regions)}. They do not belong together, or a setting is unsupported."
            )
        placed = None if regions is None else tuple(regions)
        return replace(picture, n_tokens=count, settings=self.settings, regions=placed), text

    def _confirm_geometry(self, picture: Picture) -> None:
        """Regions and pixel gradients rest on `canvases`, so the processor must agree with them."""
        shrink, (width, height) = min(1, _PROBE_SIDE / max(picture.size)), picture.size
        case = self.settings, picture.among_others, width > height, width < height
        if case in self._confirmed:
            return
        size = max(1, round(width * shrink)), max(1, round(height * shrink))
        # Each pixel's colour says where it is: red across, green down, and blue that it is one.
        across, down = torch.meshgrid(*(torch.linspace(0, 1, n) for n in size), indexing="xy")
        image = torch.stack([across, down, torch.ones_like(down)])
        pixels = (255 * image).round().byte().permute(1, 2, 0).contiguous().numpy().tobytes()
        inputs = self.inputs(Picture(size, pixels, among_others=picture.among_others))
        real, ours = inputs["pixel_values"], self.likeness(image, inputs)
        # Padding may have any colour, and edges blend with it, so only the middle is compared.
        middle = ((across - 0.5).abs() < _MIDDLE) & ((down - 0.5).abs() < _MIDDLE)
        black, white, inner = (
            self.likeness(x.expand_as(image).float(), inputs)
            for x in (0 * down, 1 + 0 * down, middle)
        )
        errors = ((real - ours) / (white - black))[(inner - black) / (white - black) > 0.9].abs()
        pixel = 1 / min(min(*size, *canvas.resized) for canvas in self.canvases(size, inputs))
        if (errors > _TOLERANCE + pixel).any():
            raise HeadwiseError(
                f"With these settings, {type(self.image_processor).__name__} places a picture "
                "otherwise than headwise expects, so regions and pixel gradients would be wrong."
            )
        self._confirmed.add(case)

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
        device = working_device(model.get_input_embeddings())
        more = {name: inputs[name].to(device) for name in self.feature_inputs}
        with align_module_device(model.base_model):
            found = self._encoded(inputs["pixel_values"].to(device, model.dtype), **more)
        return torch.cat([part.reshape(-1, part.shape[-1]) for part in found])

    def _encoded(self, pixels: Tensor, **more: Tensor) -> Sequence[Tensor]:
        found = self.model.model.get_image_features(pixel_values=pixels, return_dict=True, **more)
        return list(found.pooler_output)

    def graph_bytes(self, inputs: PictureInputs, *, unfused: bool) -> int:
        """Roughly what the tower stores for a gradient. Unfused, that has its attention weights."""
        config, pixels, tile = self.config.vision_config, inputs["pixel_values"], self.tile(inputs)
        area = as_list(config.patch_size)[0] ** 2
        tokens = len(pixels) if tile is None else pixels.numel() // (3 * area)
        keys = tokens if tile is None else tile[0] * tile[1] // area
        layers = getattr(config, "num_hidden_layers", None) or config.depth
        heads = getattr(config, "num_attention_heads", None) or config.num_heads
        width = getattr(config, "embed_dim", None) or config.hidden_size
        each = width * _SAVED_WIDTHS * self.model.dtype.itemsize + (
            4 * heads * keys if unfused else 0
        )
        return int(tokens * layers * each)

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


class WithoutVideo(Vision):
    """Needs only a tokenizer and an image processor. The whole processor needs torchvision."""

    image_processor_class: Any

    @classmethod
    def load_processor(cls, name: str, config: Any, **hub: Any) -> Any:
        return SimpleNamespace(
            tokenizer=AutoTokenizer.from_pretrained(name, **hub),
            image_processor=cls.image_processor_class.from_pretrained(name, **hub),
            # The tokenizer's own may be for text alone.
            chat_template=ProcessorMixin.get_processor_dict(name, **hub)[0].get("chat_template"),
        )

    @property
    def placeholder(self) -> str:
        return str(self.processor.tokenizer.convert_ids_to_tokens(self.token_id))

    def expansion(self, size: Size, inputs: PictureInputs) -> str:
        return self.placeholder * len(self.regions(size, inputs) or ())


def image_mask(batch: Batch) -> Tensor:
    """Which columns hold a picture's tokens, [prompt, column]."""
    return batch.columns_at(lambda p: p.positions("image") if p.pictures else ())


def required(vision: Vision | None, model: PreTrainedModel) -> Vision:
    if vision is None:
        name = model.name_or_path or type(model).__name__
        raise HeadwiseError(f"{name} is a text model, and takes no image.")
    return vision
