"""TransformerLens's `ActivationCache`, limited to the methods that are right on a `Lens`."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

from torch import Tensor
from transformer_lens import ActivationCache

from headwise.records.errors import HeadwiseError, unknown

# The rest need hook points or processed weights that a Lens lacks, and some fail silently.
_SUPPORTED = {
    "accumulated_resid",
    "apply_slice_to_batch_dim",
    "decompose_resid",
    "decompose_resid_labels",
    "items",
    "keys",
    "remove_batch_dim",
    "stack_activation",
    "to",
    "values",
}


class Cache(ActivationCache):
    def __getitem__(self, key: Any) -> Any:
        try:
            return super().__getitem__(key)
        except KeyError as error:
            raise unknown("cached activation", error.args[0], self.cache_dict) from None

    def apply_slice_to_batch_dim(self, batch_slice: Any) -> "Cache":
        sliced = super().apply_slice_to_batch_dim(batch_slice)
        return Cache(sliced.cache_dict, self.model, sliced.has_batch_dim)

    def _between_block_feature_terms(self, layer: int) -> list[tuple[str, Tensor]]:
        name, lens = f"blocks.{layer - 1}.hook_image_out", cast(Any, self.model)
        return [(f"{layer - 1}_image_out", self[name])] if name in lens.hook_dict else []


class _Gathering(Cache):
    """For methods that stack layers, which may lie on several devices."""

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key).to(next(iter(self.values())).device)


def _gathered(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def stack(cache: Cache, *args: Any, **kwargs: Any) -> Any:
        return method(
            _Gathering(cache.cache_dict, cache.model, cache.has_batch_dim), *args, **kwargs
        )

    return stack


def _refusal(name: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise HeadwiseError(f"ActivationCache.{name} is not supported on a headwise Lens.")

    return refuse


for _name, _method in vars(ActivationCache).items():
    if callable(_method) and not _name.startswith("_") and _name not in _SUPPORTED:
        setattr(Cache, _name, _refusal(_name))
    elif _name in ("accumulated_resid", "decompose_resid", "stack_activation"):
        setattr(Cache, _name, _gathered(_method))
