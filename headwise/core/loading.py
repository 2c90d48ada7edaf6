"""Loading a model by name."""

import copy
import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedModel,
)
from transformers.utils.hub import cached_file, extract_commit_hash

from headwise.core.lens import Lens
from headwise.core.model.anatomy import Anatomy
from headwise.core.model.families import Family
from headwise.core.model.layouts import layouts_of, vision_of
from headwise.core.model.vision.minigpt4 import Sources
from headwise.core.model.wrappers import unwrapped
from headwise.core.passes.gradients import with_gradients
from headwise.core.placement import Placement
from headwise.core.prompting.special_tokens import SpecialReading
from headwise.core.prompting.vocabulary import require_words
from headwise.records.errors import HeadwiseError, unknown

_HUB_OPTIONS = (
    "revision",
    "cache_dir",
    "token",
    "local_files_only",
    "subfolder",
    "trust_remote_code",
)
_DTYPES = ("float32", "float16", "bfloat16", "float64", "auto")


@with_gradients(False)
def load(
    name: str | PathLike[str],
    *,
    dtype: torch.dtype | str = torch.float32,
    device_map: Any = None,
    load_in_4bit: bool = False,
    image_options: Mapping[str, Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
    special_tokens: SpecialReading | None = None,
    family: Family | None = None,
    **options: Any,
) -> Lens:
    """A model or a PEFT adapter from the Hugging Face Hub or a folder, on any GPUs.

    The default is float32 whatever the checkpoint holds, because bfloat16 keeps only three digits
    of a gradient. A model that would not fit is refused before its weights are fetched.
    `image_options` are settings of the image processor, `template_options` are variables of the
    chat template, `special_tokens` is the default for `lens.prompt`, `family` is as for `Lens`, and
    `options` go to `from_pretrained`. A name that ends in .pth is MiniGPT-4's projection.
    """
    name, options = fspath(name), {"trust_remote_code": False} | options
    loader = _Loader(dtype, device_map, load_in_4bit, family)
    try:
        lens = (
            loader.minigpt4(name, options) if name.endswith(".pth") else loader.lens(name, options)
        )
    except HeadwiseError:
        raise
    except (OSError, ValueError) as error:
        raise HeadwiseError(
            f"Could not load the model {name!r}. Check its name and your access to it. "
            f"{_first_line(error)}"
        ) from error
    if image_options:
        lens.vision.configure(image_options)
    lens.prompter.configure(template_options or {}, special_tokens)
    return lens


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _optional_file(name: str, file: str, hub: Mapping[str, Any]) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)


@dataclass(frozen=True)
class _Loader:
    dtype: torch.dtype | str
    device_map: Any
    in_4_bits: bool
    family: Family | None

    def lens(self, name: str, options: dict[str, Any], tokenizer: Any = None) -> Lens:
        hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
        file = _optional_file(name, "config.json", hub)
        if not file and (settings := _optional_file(name, "adapter_config.json", hub)):
            return self._adapted(name, Path(settings), hub, options)
        # One commit serves every file, and goes into the record of each run.
        if commit := extract_commit_hash(file, None):
            hub["revision"] = commit
        config = AutoConfig.from_pretrained(name, **hub)
        kind = (
            AutoModelForImageTextToText if vision_of(config, self.family) else AutoModelForCausalLM
        )
        settled = self._settled(_shapes(kind, config, hub), options | hub)
        if tokenizer is None or kind is AutoModelForImageTextToText:
            processor = self._processor(name, config, hub)
            if tokenizer is not None:
                processor.tokenizer = tokenizer
        else:
            processor = tokenizer
        return Lens(_weights(kind, name, settled), processor, revision=commit, family=self.family)

    def _settled(self, shapes: PreTrainedModel, options: Mapping[str, Any]) -> dict[str, Any]:
        anatomy = Anatomy(shapes, layouts_of(shapes, self.family).families[0])
        its_own = self.dtype in ("auto", None)
        dtype = (
            shapes.dtype
            if its_own
            else getattr(torch, str(self.dtype).removeprefix("torch."), None)
        )
        if not isinstance(dtype, torch.dtype):
            raise unknown("dtype", self.dtype, _DTYPES)
        found = Placement(anatomy, dtype, self.device_map, self.in_4_bits, options).settled()
        return found | ({"dtype": "auto"} if its_own else {})

    def _processor(self, name: str, config: Any, hub: Mapping[str, Any]) -> Any:
        vision = vision_of(config, self.family)
        try:
            if vision:
                found = vision.load_processor(name, config, **hub)
            else:
                found = AutoTokenizer.from_pretrained(name, **hub)
        except (OSError, ValueError, TypeError) as error:
            raise HeadwiseError(
                f"Could not load the tokenizer{' or processor' if vision else ''} of {name!r}. "
                f"Save it beside the weights. {_first_line(error)}"
            ) from error
        require_words(getattr(found, "tokenizer", found))
        return found

    def _adapted(
        self, name: str, settings: Path, hub: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Lens:
        if not find_spec("peft"):
            raise HeadwiseError(f"{name} is an adapter, which needs PEFT: pip install peft")
        from peft import PeftModel, load_peft_weights

        about = json.loads(settings.read_bytes())
        if not (base := about.get("base_model_name_or_path")):
            raise HeadwiseError(
                f"{settings} names no base model. Use hw.Lens(peft_model, tokenizer)."
            )
        its_own = {key: x for key, x in options.items() if key not in ("revision", "subfolder")}
        where = {key: x for key, x in hub.items() if key != "trust_remote_code"}
        has_own = _optional_file(name, "tokenizer_config.json", hub)
        tokenizer = AutoTokenizer.from_pretrained(name, **hub) if has_own else None
        lens = self.lens(base, its_own | {"revision": about.get("revision")}, tokenizer)
        # PEFT would rewrite the base's weight files: in place, if their path is relative.
        if "disk" in (getattr(lens.model, "hf_device_map", None) or {}).values():
            raise HeadwiseError(
                f"The adapter {name!r} cannot be loaded while layers of {base!r} are on the disk. "
                "Load it in 16 or 4 bits, or merge it into its base and load that."
            )
        _fit_vocabulary(lens, name, load_peft_weights(name, device="cpu", **where))
        where |= {key: options[key] for key in ("offload_folder", "max_memory") if key in options}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")
            try:
                model = unwrapped(PeftModel.from_pretrained(lens.model, name, **where))
            except (UserWarning, RuntimeError) as error:
                raise HeadwiseError(
                    f"The adapter {name!r} does not fit {base!r}. {error!s:.300}"
                ) from error
        return Lens(model, lens.processor, revision=lens.revision, family=self.family)

    def minigpt4(self, checkpoint: str, options: dict[str, Any]) -> Lens:
        named = {key: options.pop(key) for key in ("language_model", "blip2") if key in options}
        sources = Sources(checkpoint, **named)
        tokenizer = self._processor(sources.language_model, sources.language_config, {})
        llama = _shapes(AutoModelForCausalLM, sources.language_config, {})
        with torch.device("meta"):
            shapes = sources.joined(llama, tokenizer)
        settled = self._settled(shapes, options)
        if quantised := settled.get("quantization_config") if self.in_4_bits else None:
            quantised.llm_int8_skip_modules = ["lm_head"]  # the language model is loaded by itself
        llama = _weights(AutoModelForCausalLM, sources.language_model, settled)
        return Lens(*sources.assembled(llama, tokenizer))


def _fit_vocabulary(lens: Lens, adapter: str, weights: Mapping[str, torch.Tensor]) -> None:
    """Grow the model for tokens that an adapter has added, if it brings every row for them."""
    names = {module: name for name, module in lens.model.named_modules()}
    ends = [
        (f"{names[m]}.weight", f"{names[m]}.base_layer.weight")
        for m in (lens.cfg.embed, lens.cfg.unembed)
    ]
    embed, head = ([len(x) for key, x in weights.items() if key.endswith(end)] for end in ends)
    tied = lens.cfg.embed.weight is lens.cfg.unembed.weight
    if embed and embed[0] != lens.cfg.d_vocab:
        if not (head or (tied and any(key.endswith(ends[0][1]) for key in weights))):
            raise HeadwiseError(
                f"The adapter {adapter!r} adds tokens, but has no output weights for them, which "
                "would be left random."
            )
        lens.model.resize_token_embeddings(embed[0], mean_resizing=False)


def _shapes(kind: Any, config: Any, hub: Mapping[str, Any]) -> PreTrainedModel:
    with torch.device("meta"):
        remote = hub.get("trust_remote_code", False)
        shapes: PreTrainedModel = kind.from_config(copy.deepcopy(config), trust_remote_code=remote)
    return shapes


def _weights(kind: Any, name: str, options: Mapping[str, Any]) -> PreTrainedModel:
    model, report = kind.from_pretrained(name, output_loading_info=True, **options)
    if missing := sorted(report["missing_keys"]):
        raise HeadwiseError(
            f"The checkpoint {name!r} lacks {len(missing)} weights, such as {missing[0]}, "
            "which would be left random."
        )
    return model
