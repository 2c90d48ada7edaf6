"""Qwen's vision models, whose pictures have rotary positions in height and width."""

from collections.abc import Sequence

import torch
from einops import repeat
from jaxtyping import Float, Int
from torch import Tensor
from transformers import Qwen2VLImageProcessorPil

from headwise.core.batch import Batch
from headwise.core.model.vision.base import PictureInputs, Regions, WithoutVideo, image_mask
from headwise.core.model.vision.canvas import Canvas, Size
from headwise.records.prompt import Prompt


class Qwen2VL(WithoutVideo):
    """And Qwen2.5-VL, which differs only within the tower."""

    feature_inputs = ("image_grid_thw",)
    image_processor_class = Qwen2VLImageProcessorPil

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


class Qwen3VL(Qwen2VL):
    """Its tower's inner layers also give features, which the first blocks add to the stream."""

    deep = True

    def _encoded(self, pixels: Tensor, **more: Tensor) -> Sequence[Tensor]:
        found = self.model.model.get_image_features(pixel_values=pixels, return_dict=True, **more)
        depths = [found.pooler_output, *found.deepstack_features]
        parts = [x if isinstance(x, Tensor) else torch.cat(list(x)) for x in depths]
        return [torch.cat([part.to(parts[0].device) for part in parts], -1)]
