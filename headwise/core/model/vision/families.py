"""LLaVA, LLaVA-NeXT, Idefics3 and SmolVLM, Gemma 3 and Qwen2.5-VL."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor
from transformers import (
    AutoTokenizer,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    ProcessorMixin,
    Qwen2VLImageProcessorPil,
)
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension
from transformers.models.llava_next.modeling_llava_next import unpad_image

from headwise.core.batch import Batch
from headwise.core.model.vision.base import PictureInputs, Vision, image_mask
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.records.errors import HeadwiseError
from headwise.records.picture import Region
from headwise.records.prompt import Prompt

Regions = Sequence[Region | None]


class Llava(Vision):
    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        processor, tile = self.image_processor, self.tile(inputs) or size
        edge = processor.size.get("shortest_edge")
        if not processor.do_resize:
            resized = size
        elif edge is None:
            resized = processor.size["width"], processor.size["height"]
        else:  # a picture that is first padded to a square fits by its longer side
            side = max(size) if getattr(processor, "do_pad", False) else min(size)
            resized = int(edge * size[0] / side), int(edge * size[1] / side)
        left, top = (-((have - want) // 2) for have, want in zip(resized, tile, strict=True))
        return [Canvas("whole", tile, resized, (left, top))]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        found = self.canvases(size, inputs)[0].regions(size, self.config.vision_config.patch_size)
        keeps_class_token = self.config.vision_feature_select_strategy == "full" and (
            self.config.vision_config.model_type == "clip_vision_model"
        )
        return [None, *found] if keeps_class_token else list(found)


class LlavaNext(Vision):
    feature_inputs = ("image_sizes",)

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        height, width = select_best_resolution(size[::-1], self.config.image_grid_pinpoints)
        shaped = torch.empty(0, size[1], size[0]).numpy()
        fitted = get_patch_output_size(shaped, (height, width), ChannelDimension.FIRST)[::-1]
        corner = (width - fitted[0]) // 2, (height - fitted[1]) // 2
        whole = Canvas.filled("whole", *self.tile(inputs) or size)
        return [whole, Canvas("tiles", (width, height), fitted, corner)]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        """The tiles' tokens run across the whole canvas, less its padding, with a row separator."""
        patch, (whole, tiled) = self.config.vision_config.patch_size, self.canvases(size, inputs)
        cells = list(tiled.regions(size, patch))
        grid = torch.arange(len(cells)).reshape(1, tiled.size[1] // patch, -1)
        rows = unpad_image(grid, size[::-1])[0].tolist()
        tiles = [region for row in rows for region in (*(cells[i] for i in row), None)]
        return [*whole.regions(size, patch), *tiles]


class Idefics3(Vision):
    feature_inputs = ("pixel_attention_mask",)
    processor_options: Mapping[str, Any] = {"return_row_col_info": True}

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        width, height = self.tile(inputs) or size
        rows, columns = int(inputs["rows"][0][0]), int(inputs["cols"][0][0])
        tiled = [Canvas.filled("tiles", columns * width, rows * height)] if rows else []
        return [*tiled, Canvas.filled("whole", width, height)]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        side = self.config.vision_config.patch_size * self.config.scale_factor
        canvases, tile = self.canvases(size, inputs), self.tile(inputs)
        return [region for canvas in canvases for region in canvas.regions(size, side, tile)]

    def last_tile(self, inputs: PictureInputs) -> PictureInputs:
        return {name: inputs[name][:, -1:] for name in ("pixel_values", *self.feature_inputs)}


class SmolVLM(Idefics3):
    @staticmethod
    def load_processor(name: str, config: Any, **hub: Any) -> Any:
        """Its own adds only video to Idefics3's, and for that needs torchvision."""
        tower, tokenizer = config.vision_config, AutoTokenizer.from_pretrained(name, **hub)
        settings, _ = Idefics3Processor.get_processor_dict(name, **hub)
        return Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(name, **hub),
            tokenizer,
            image_seq_len=(tower.image_size // tower.patch_size // config.scale_factor) ** 2,
            chat_template=settings.get("chat_template") or tokenizer.chat_template,
        )


class Gemma3(Vision):
    bidirectional = True

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        if len(inputs["pixel_values"]) > 1:
            raise HeadwiseError("Gemma 3's pan-and-scan crops are not supported. Switch them off.")
        return [Canvas.filled("whole", *self.tile(inputs) or size)]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        (canvas,) = self.canvases(size, inputs)
        return list(canvas.regions(size, canvas.size[0] / self.config.mm_tokens_per_image**0.5))

    def pass_inputs(self, batch: Batch, start: int) -> dict[str, Tensor]:
        # For every column, since the mask is built on absolute ones. After the last picture it is
        # left out, and attention is plainly causal again.
        mask = image_mask(batch)
        return (
            {"token_type_ids": mask.expand(batch.size, -1).long()} if mask[:, start:].any() else {}
        )

    def stock_inputs(self, batch: Batch) -> dict[str, Tensor]:
        return super().stock_inputs(batch) | {"token_type_ids": (batch.ids == self.token_id).long()}


class Qwen25VL(Vision):
    """Needs only a tokenizer and an image processor; the full processor needs torchvision."""

    feature_inputs = ("image_grid_thw",)
    placeholder = "<|image_pad|>"

    @staticmethod
    def load_processor(name: str, config: Any, **hub: Any) -> Any:
        return SimpleNamespace(
            tokenizer=AutoTokenizer.from_pretrained(name, **hub),
            image_processor=Qwen2VLImageProcessorPil.from_pretrained(name, **hub),
            # The tokenizer's own may be for text alone.
            chat_template=ProcessorMixin.get_processor_dict(name, **hub)[0].get("chat_template"),
        )

    @property
    def _side(self) -> int:
        return int(self.image_processor.patch_size * self.image_processor.merge_size)

    def tile(self, inputs: PictureInputs) -> None:
        return None

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        _, height, width = (inputs["image_grid_thw"][0] * self.image_processor.patch_size).tolist()
        return [Canvas.filled("whole", width, height)]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        return list(self.canvases(size, inputs)[0].regions(size, self._side))

    def expansion(self, inputs: PictureInputs) -> str:
        return self.placeholder * (
            len(inputs["pixel_values"]) // self.image_processor.merge_size**2
        )

    def arranged(self, tiles: Float[Tensor, "tile 3 y x"], inputs: PictureInputs) -> Tensor:
        processor = self.image_processor
        sizes = dict.fromkeys("ij", processor.merge_size) | dict.fromkeys(
            "yx", processor.patch_size
        )
        layout = "1 c (r i y) (k j x) -> (r k i j) (c t y x)"
        return repeat(tiles, layout, t=processor.temporal_patch_size, **sizes)

    def pass_inputs(self, batch: Batch, start: int) -> dict[str, Tensor]:
        if not any(prompt.pictures for prompt in batch.prompts):
            return {}
        sequences = zip(batch.prompts, batch.positions.expand(batch.size, -1), strict=False)
        found = [self._three_axes(prompt, at[start:].clamp(min=0)) for prompt, at in sequences]
        return {"position_ids": torch.stack(found, 1)}

    def _three_axes(self, prompt: Prompt, positions: Int[Tensor, " n"]) -> Int[Tensor, "3 n"]:
        """Rotary positions in time, height and width. Generated tokens count on from the last."""
        merge, grids = self.config.vision_config.spatial_merge_size, []
        for picture in prompt.pictures:
            columns = len({region.left for region in picture.regions or () if region})
            grids.append([1, merge * picture.n_tokens // columns, merge * columns])
        whole = Batch.of(prompt)
        known, _ = self.model.model.get_rope_index(
            whole.ids, mm_token_type_ids=image_mask(whole).int(), image_grid_thw=torch.tensor(grids)
        )
        within = positions.clamp(max=len(prompt) - 1)
        return known[:, 0, within] + positions - within

    def stock_inputs(self, batch: Batch) -> dict[str, Tensor]:
        return super().stock_inputs(batch) | {
            "mm_token_type_ids": (batch.ids == self.token_id).int()
        }
