"""How each layer reads the stream and writes to it, in one form for every family."""

from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor, nn

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.weights import effective_matrix
from headwise.core.passes.sites import Point
from headwise.core.passes.taps import Tap
from headwise.records.errors import HeadwiseError
from headwise.records.prompt import Prompt

PerHead = Float[Tensor, "head d_head d_model"]
_names: WeakKeyDictionary[Anatomy, list[str | None]] = WeakKeyDictionary()


class Wiring(NamedTuple):
    """One layer's matrices as they are applied, with no norm folded in."""

    reads: tuple[PerHead, PerHead, PerHead]
    """For q, k and v. Each query head has its group's k and v."""
    writes: PerHead
    norm: nn.Module | None
    """Between the stream and `reads`."""
    output_norm: nn.Module | None
    """Between the sum of `writes` and the stream."""

    @classmethod
    def of(cls, lens: Lens, layer: int) -> "Wiring":
        anatomy = lens.cfg
        block, heads, d_head = anatomy.blocks[layer], anatomy.n_heads, anatomy.d_head

        def matrix(module: nn.Module, inputs: int) -> Tensor:
            return lens.with_model(partial(effective_matrix, module, inputs, anatomy.dtype))

        parts = [matrix(m, anatomy.d_model).unflatten(0, (-1, d_head)) for m in block.qkv]
        if anatomy.family.interleaved:
            parts = list(parts[0].unflatten(0, (heads, 3)).unbind(1))
        elif len(parts) == 1:
            parts = list(parts[0].split([heads, *[anatomy.n_key_value_heads] * 2]))
        q, k, v = (
            (x if len(x) == heads else x.repeat_interleave(heads // len(x), 0)).to(anatomy.device)
            for x in parts
        )
        writes = matrix(block.out, heads * d_head).T.unflatten(0, (heads, d_head))
        output_norm = None if block.attn_out is block.attention else block.attn_out
        return cls((q, k, v), writes.to(anatomy.device), input_norms(lens, layer)[0], output_norm)


def input_norms(lens: Lens, layer: int) -> list[nn.Module | None]:
    """Those before attention and, where the two run side by side, before the MLP."""
    if lens.cfg not in _names:
        _names[lens.cfg] = _traced(lens)
    block = lens.cfg.blocks[layer].whole
    return [None if name is None else block.get_submodule(name) for name in _names[lens.cfg]]


def _traced(lens: Lens) -> list[str | None]:
    """Families name these norms in many ways, so they are found by following a pass."""
    block, seen = lens.cfg.blocks[0], dict[nn.Module, tuple[Tensor, Tensor]]()
    norms = {m: name for name, m in block.whole.named_children() if "Norm" in type(m).__name__}
    readers = [block.qkv[0], *([block.mlp] if block.mlp and not block.after_mid else [])]

    def noted(module: nn.Module, x: Tensor, output: Tensor) -> Tensor:
        seen[module] = x, output
        return output

    taps = [Tap(Point("resid_pre", 0)), Tap(Point("resid_post", 0))]
    around = {module: partial(noted, module) for module in (*norms, *readers)}
    stream = lens.unedited().read(Prompt((2, 3)), taps, around=around)[taps[0]]

    def between(reader: nn.Module) -> str | None:
        wanted = seen[reader][0]
        called = [m for m in seen if m in norms and torch.equal(seen[m][0].cpu(), stream.cpu())]
        fitting = [m for m in called if torch.equal(seen[m][1].cpu(), wanted.cpu())]
        if fitting:  # two with equal gains both fit, and attention's is called first
            return norms[fitting[0 if reader is readers[0] else -1]]
        if not torch.equal(wanted.cpu(), stream.cpu()):
            raise HeadwiseError("This model's layers read the stream through more than a norm.")
        return None

    return list(map(between, readers))
