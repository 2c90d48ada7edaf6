"""The LLaVA models, InternVL, Idefics3 and SmolVLM, and Gemma 3."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import (
    AutoTokenizer,
    GotOcr2ImageProcessorPil,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    LlavaOnevisionImageProcessorPil,
)
from transformers.image_processing_utils import get_patch_output_size, select_best_resolution
from transformers.image_utils import ChannelDimension
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas
from transformers.models.llava_next.modeling_llava_next import unpad_image

from headwise.core.batch import Batch
from headwise.core.model.vision.base import PictureInputs, Regions, Vision, WithoutVideo, image_mask
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.records.errors import HeadwiseError
from headwise.records.picture import Picture, Region


class Llava(Vision):
    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        processor, tile = self.image_processor, self.tile(inputs) or size
        edge = processor.size.get("shortest_edge")
        if not processor.do_resize:
            resized = size
        elif edge is None:
            resized = processor.size["width"], processor.size["height"]
        else:  # a picture that is first padded to a square fits by its longer side
            # CLIP's own processor takes do_pad too, but only pads a batch to one size.
            squared = hasattr(processor, "pad_to_square") and processor.do_pad
            side = max(size) if squared else min(size)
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
    feature_inputs: tuple[str, ...] = ("image_sizes",)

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
        # A tile's last few pixels go unseen where patches do not fill it.
        across, down = (tiled.size[axis] // whole.size[axis] for axis in (0, 1))
        cells, side = list(tiled.regions(size, patch, whole.size)), whole.size[0] // patch
        grid = torch.arange(len(cells)).reshape(down, across, side, side).transpose(1, 2)
        rows = unpad_image(grid.reshape(1, down * side, -1), size[::-1])[0].tolist()
        rows = self._pooled([[cells[i] for i in row] for row in rows], side)
        return [*whole.regions(size, patch), *(region for row in rows for region in (*row, None))]

    def _pooled(self, rows: list[Regions], side: int) -> list[Regions]:
        return rows


class LlavaOnevision(WithoutVideo, LlavaNext):
    """A prompt's only picture is tiled. Each of several is padded to one square."""

    feature_inputs = ("image_sizes", "batch_num_images")
    image_processor_class = LlavaOnevisionImageProcessorPil
    minds_company = True

    def _processed(self, picture: Picture) -> PictureInputs:
        images = [picture.image] * (2 if picture.among_others else 1)
        found = self.image_processor([images], return_tensors="pt")
        return {name: found[name][:1] for name in ("pixel_values", *self.feature_inputs)}

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        if inputs["batch_num_images"][0] == 1:
            return super().canvases(size, inputs)
        side = inputs["pixel_values"].shape[-1]
        width, height = (max(1, round(side * length / max(size))) for length in size)
        corner = (side - width) // 2, (side - height) // 2
        return [Canvas("whole", (side, side), (width, height), corner)]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        if inputs["batch_num_images"][0] == 1:
            return super().regions(size, inputs)
        (canvas,) = self.canvases(size, inputs)
        return [*canvas.regions(size, self.config.vision_config.patch_size), None]

    def _pooled(self, rows: list[Regions], side: int) -> list[Regions]:
        """Past some number of tiles, the grid of features is resized to hold no more."""
        most = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        ratio = math.sqrt(len(rows) * len(rows[0]) / (most * side**2))
        if ratio <= 1.1:
            return rows
        _, lefts, tops, rights, bottoms = zip(*filter(None, chain(*rows)), strict=True)
        xs = np.linspace(min(lefts), max(rights), int(len(rows[0]) // ratio) + 1).tolist()
        ys = np.linspace(min(tops), max(bottoms), int(len(rows) // ratio) + 1).tolist()
        return [
            [Region("tiles", left, top, right, bottom) for left, right in pairwise(xs)]
            for top, bottom in pairwise(ys)
        ]


class InternVL(WithoutVideo):
    image_processor_class = GotOcr2ImageProcessorPil
    processor_options: Mapping[str, Any] = {"crop_to_patches": True}  # as its processor insists

    def canvases(self, size: Size, inputs: PictureInputs) -> Sequence[Canvas]:
        (width, height), processor = self.tile(inputs) or size, self.image_processor
        whole = Canvas.filled("whole", width, height)
        if len(inputs["pixel_values"]) == 1:
            return [whole]
        counts = processor.min_patches, processor.max_patches
        columns, rows = get_optimal_tiled_canvas(size[::-1], (height, width), *counts)
        return [Canvas.filled("tiles", columns * width, rows * height), whole]

    def regions(self, size: Size, inputs: PictureInputs) -> Regions:
        side = self.config.vision_config.patch_size[0] / self.config.downsample_ratio
        canvases, tile = self.canvases(size, inputs), self.tile(inputs)
        return [region for canvas in canvases for region in canvas.regions(size, side, tile)]

    def expansion(self, size: Size, inputs: PictureInputs) -> str:
        marks = self.processor.tokenizer
        return f"{marks.start_image_token}{super().expansion(size, inputs)}{marks.end_image_token}"

    def last_tile(self, inputs: PictureInputs) -> PictureInputs:
        return {"pixel_values": inputs["pixel_values"][-1:]}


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
    @classmethod
    def load_processor(cls, name: str, config: Any, **hub: Any) -> Any:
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
