"""The same hook points, as modules that nnsight can trace."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from headwise.core.adapters.transformer_lens import grow_points
from headwise.records.errors import HeadwiseError

if TYPE_CHECKING:
    from headwise.core.lens import Lens


class Traceable(nn.Module):
    """Has points of its own, since nnsight marks for good the modules that it wraps."""

    def __init__(self, lens: "Lens") -> None:
        super().__init__()
        grow_points(self, lens.cfg)

        def through(x: Tensor, hook: Any) -> Any:
            return self.get_submodule(hook.name)(x)

        # Every point is hooked, so a trace sees whole sequences. Closures keep the Lens and the
        # model out of this module's tree.
        self._hooked = lambda: lens.hooks([(None, through)])

    def forward(self, *inputs: Any, **options: Any) -> Any:
        with self._hooked() as lens:
            return lens(*inputs, **options)

    def generate(self, *inputs: Any, **options: Any) -> Any:
        with self._hooked() as lens:
            return lens.generate(*inputs, **options)


def traceable(lens: "Lens") -> Any:
    try:
        from nnsight import NNsight  # only on request: importing it patches Tensor.backward
        from nnsight.intervention.envoy import traceable as as_trace
    except ImportError:
        raise HeadwiseError(
            'This needs nnsight. In the clone, run: pip install ".[nnsight]"'
        ) from None

    class Traced(NNsight):
        @as_trace
        def generate(self, *inputs: Any, **options: Any) -> Any:
            return self._module.generate(*inputs, **options)

    return Traced(Traceable(lens))
