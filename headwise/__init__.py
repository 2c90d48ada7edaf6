"""See what each attention head does while a model is pushed towards a chosen output."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from headwise.core.lens import Lens as Lens
    from headwise.core.loading import load as load
    from headwise.records.errors import HeadwiseError as HeadwiseError
    from headwise.records.head import Head as Head
    from headwise.records.head import top_heads as top_heads
    from headwise.records.intervals import bootstrap as bootstrap
    from headwise.records.prompt import Prompt as Prompt
    from headwise.records.run import Run as Run
    from headwise.records.run_folder import load_run as load_run

# Importing torch takes seconds, so each name loads on first use.
_HOMES = {
    "Head": "records.head",
    "HeadwiseError": "records.errors",
    "Lens": "core.lens",
    "Prompt": "records.prompt",
    "Run": "records.run",
    "bootstrap": "records.intervals",
    "load": "core.loading",
    "load_run": "records.run_folder",
    "top_heads": "records.head",
}
_PACKAGES = ("attacks", "circuits", "extend", "interventions", "probes", "studies", "viz")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"headwise.{_HOMES[name]}"), name)
    if name in _PACKAGES:
        return import_module(f"headwise.{name}")
    raise AttributeError(f"module 'headwise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_PACKAGES])
