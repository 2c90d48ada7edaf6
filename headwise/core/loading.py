"""Loading a model by name."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils.hub import cached_file, extract_commit_hash

from headwise.core.lens import Lens
from headwise.core.model.families import Family, family_of
from headwise.core.model.vision.minigpt4 import assemble
from headwise.core.passes.gradients import with_gradients
from headwise.records.errors import HeadwiseError

_HUB_OPTIONS = (
    "revision",
    "cache_dir",
    "token",
    "local_files_only",
    "subfolder",
    "trust_remote_code",
)


@with_gradients(False)
def load(
    name: str | PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    device_map: Any = None,
    image_options: Mapping[str, Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
    family: Family | None = None,
    **options: Any,
) -> Lens:
    """A model from the Hugging Face Hub or a folder, on the GPU if there is one.

    The default is float32 whatever the checkpoint holds, because bfloat16 keeps only three digits
    of a gradient. `image_options` are settings of the image processor, `template_options` are
    variables of the chat template, `family` is as for `Lens`, and `options` go to
    `from_pretrained`. A name that ends in .pth is MiniGPT-4's projection.
    """
    name = fspath(name)
    if device_map is None and torch.cuda.is_available():
        device_map = "cuda"
    options = {"trust_remote_code": False, "dtype": dtype, "device_map": device_map} | options
    try:
        lens = (
            Lens(*assemble(name, **options))
            if name.endswith(".pth")
            else _loaded(name, family, options)
        )
    except HeadwiseError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise HeadwiseError(
            f"Could not load the model {name!r}. Check its name and your access to it. {reason}"
        ) from error
    if image_options:
        lens.vision.configure(image_options)
    lens.prompter.configure(template_options or {})
    return lens


def _loaded(name: str, family: Family | None, options: dict[str, Any]) -> Lens:
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    # One commit serves every file, and goes into the record of each run.
    commit = extract_commit_hash(cached_file(name, "config.json", **hub), None)
    if commit:
        hub["revision"] = options["revision"] = commit
    config = AutoConfig.from_pretrained(name, **hub)
    vision = family_of(config, family).vision  # refuses before any weights are fetched
    processor = (
        vision.load_processor(name, config, **hub)
        if vision
        else AutoTokenizer.from_pretrained(name, **hub)
    )
    loader: Any = AutoModelForImageTextToText if vision else AutoModelForCausalLM
    model, report = loader.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise HeadwiseError(
            f"The checkpoint {name!r} lacks {len(missing)} weights, such as {missing[0]}, "
            "which would be left random."
        )
    return Lens(model, processor, revision=commit, family=family)
