"""Loading a model by name, and saying exactly what was loaded."""

import json
import platform
from collections.abc import Mapping
from importlib.metadata import version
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

from headwise.core.families import family_of
from headwise.core.lens import Lens
from headwise.core.vision.minigpt4 import assemble
from headwise.core.vocabulary import digest
from headwise.records.errors import HeadwiseError

_LIBRARIES = ("headwise", "torch", "transformers", "tokenizers", "transformer-lens", "xarray")
_HUB_OPTIONS = (
    "revision",
    "cache_dir",
    "token",
    "local_files_only",
    "subfolder",
    "trust_remote_code",
)


def load(
    name: str | PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    device_map: Any = None,
    image_options: Mapping[str, Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> Lens:
    """A model from the Hugging Face Hub or a folder, on the GPU if there is one.

    The default is float32 whatever the checkpoint holds, because bfloat16 keeps only three digits
    of a gradient. `image_options` are settings of the image processor, `template_options` are
    variables of the chat template, and `options` go to `from_pretrained`.
    A name that ends in .pth is MiniGPT-4's projection.
    """
    name = fspath(name)
    if device_map is None and torch.cuda.is_available():
        device_map = "cuda"
    options = {"trust_remote_code": False, "dtype": dtype, "device_map": device_map} | options
    try:
        lens = Lens(*assemble(name, **options)) if name.endswith(".pth") else _loaded(name, options)
    except HeadwiseError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise HeadwiseError(
            f"Could not load the model {name!r}. Check its name and your access to it. {reason}"
        ) from error
    if image_options:
        lens.engine.vision.configure(image_options)
    lens.prompter.configure(template_options or {})
    return lens


def _loaded(name: str, options: dict[str, Any]) -> Lens:
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    # One commit serves every file, and goes into the record of each run.
    commit = extract_commit_hash(cached_file(name, "config.json", **hub), None)
    if commit:
        hub["revision"] = options["revision"] = commit
    config = AutoConfig.from_pretrained(name, **hub)
    vision = family_of(config).vision  # refuses before any weights are fetched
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
    return Lens(model, processor, revision=commit)


def provenance(lens: Lens) -> dict[str, Any]:
    config, images = lens.model.config, getattr(lens.processor, "image_processor", None)
    weights = [w.detach().flatten() for w in lens.model.parameters() if not w.is_meta]
    return {
        "model": lens.model.name_or_path,
        "revision": lens.revision,
        # Tells checkpoints apart where there is no revision, as for a local fine-tune.
        "weights_sample": digest([w[:: max(1, len(w) // 16)].tolist() for w in weights]),
        "model_type": config.model_type,
        "image_processor": None if images is None else json.loads(images.to_json_string()),
        "dtype": str(lens.cfg.dtype).removeprefix("torch."),
        "device": lens.cfg.device.type,
        "threads": torch.get_num_threads(),
        "chunk_tokens": lens.engine.chunk_tokens,
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
    }


def identity(lens: Lens) -> dict[str, Any]:
    """What must stay the same for work to resume. The machine and the model's path may change."""
    known = provenance(lens)
    sees = known["image_processor"] is not None
    return {name: known[name] for name in ("weights_sample", "model_type", "dtype")} | {
        "chat_template": lens.processor and lens.prompter.template,
        "image_settings": lens.engine.vision.settings if sees else None,
    }
