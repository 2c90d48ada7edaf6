"""Controls: what the same statistics give when the target loss is replaced by a meaningless one."""

from collections.abc import Iterator, Sequence

import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

STATISTICS = ("cosine", "spearman", "head_share", "head_cosine", "head_spearman")


def read_outs(count: int, vocab: int, seed: int) -> Iterator[Float[Tensor, " vocab"]]:
    """Gaussian directions in logit space. The k-th depends only on the seed and the vocabulary."""
    generator = torch.Generator().manual_seed(int(seed))
    for _ in range(count):
        direction = torch.randn(vocab, generator=generator, dtype=torch.float64)
        yield direction - direction.mean()


def p_values(
    real: xr.DataArray,
    controls: xr.DataArray,
    *,
    signed: bool,
    together: Sequence[str] = ("layer", "head", "kv_head"),
) -> xr.DataArray:
    """The two-sided rank of `real` among its controls; by max-T over the axes `together`.

    A control is as likely as its negative, so a `signed` statistic is centred on 0. Spearman's ρ
    ignores signs, and is centred on the mean of all the values.
    """
    pooled = xr.concat([real.expand_dims("control"), controls.drop_vars("control")], "control")
    size = abs(pooled if signed else pooled - pooled.mean("control"))
    scale = (size**2).mean("control") ** 0.5
    scaled = size / scale.where(scale > 0, 1)
    observed = scaled.isel(control=0)
    rivals = scaled.isel(control=slice(1, None)).fillna(0)
    rivals = rivals.max([axis for axis in real.dims if axis in together])
    ranked = (1 + (rivals >= observed).sum("control")) / pooled.sizes["control"]
    return ranked.where(observed.notnull()).transpose(*real.dims)


def with_controls(found: xr.Dataset, controls: xr.Dataset, *, fair: bool) -> xr.Dataset:
    """Add each statistic's `control_<name>` values and its `<name>_p`.

    That is NaN unless the comparison is `fair`: an attack serves the real loss, not the controls.
    """
    added = {}
    for name in (name for name in STATISTICS if name in controls):
        added[f"control_{name}"] = controls[name]
        p = p_values(found[name], controls[name], signed="spearman" not in name)
        added[f"{name}_p"] = p.where(fair)
    return found.assign(added)
