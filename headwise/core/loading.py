"""Loading a model by name, and saying exactly what was loaded."""

import platform
from importlib.metadata import version
from os import PathLike, fspath
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.hub import cached_file, extract_commit_hash

from headwise.core.families import family_of
from headwise.core.lens import Lens
from headwise.core.vocabulary import digest
from headwise.records.errors import HeadwiseError

_LIBRARIES = ("headwise", "torch", "transformers", "tokenizers", "transformer-lens", "xarray")
_HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "subfolder")


def load(
    name: str | PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    device_map: Any = None,
    **options: Any,
) -> Lens:
    """A model from the Hugging Face Hub or a folder, on the GPU if there is one.

    The default is float32 whatever the checkpoint holds, because bfloat16 keeps only three digits
    of a gradient. `options` go to `from_pretrained`.
    """
    name = fspath(name)
    hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
    hub["trust_remote_code"] = options.setdefault("trust_remote_code", False)
    if device_map is None and torch.cuda.is_available():
        device_map = "cuda"
    try:
        # One commit serves every file, and goes into the record of each run.
        commit = extract_commit_hash(cached_file(name, "config.json", **hub), None)
        if commit:
            hub["revision"] = options["revision"] = commit
        family_of(AutoConfig.from_pretrained(name, **hub))  # before gigabytes are downloaded
        tokenizer = AutoTokenizer.from_pretrained(name, **hub)
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=device_map, output_loading_info=True, **options
        )
    except HeadwiseError:
        raise
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise HeadwiseError(f"Could not load the model {name!r}: {reason}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise HeadwiseError(
            f"The checkpoint {name!r} lacks {len(missing)} weights, such as {missing[0]}, "
            "which would be left random."
        )
    return Lens(model, tokenizer, revision=commit)


def provenance(lens: Lens) -> dict[str, Any]:
    config = lens.model.config
    weights = [w.detach().flatten() for w in lens.model.parameters() if not w.is_meta]
    return {
        "model": lens.model.name_or_path,
        "revision": lens.revision,
        # Tells checkpoints apart where there is no revision, as for a local fine-tune.
        "weights_sample": digest([w[:: max(1, len(w) // 16)].tolist() for w in weights]),
        "model_type": config.model_type,
        "dtype": str(lens.cfg.dtype).removeprefix("torch."),
        "device": lens.cfg.device.type,
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version()} | {n: version(n) for n in _LIBRARIES},
    }
