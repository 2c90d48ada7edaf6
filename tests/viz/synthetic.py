"""Results of the size that real work gives, filled with noise."""

import numpy as np
import xarray as xr

import headwise as hw
from headwise.records.prompt import Spans, Suffix


def _prompt(length, **spans):
    return hw.Prompt(tuple(range(length)), tuple(f" word{i}" for i in range(length)), Spans(spans))


def run_of_7b_shape(steps=80, length=64):
    random = np.random.default_rng(0)
    prompt = _prompt(
        length, user=range(5, 30), suffix=range(30, 50), target=range(length - 7, length)
    )

    def noise(coords, *names):
        shape = list(map(len, coords.values()))
        return {name: xr.DataArray(random.normal(size=shape) * 1e-4, coords) for name in names}

    along, heads = {"step": range(steps + 1)}, {"layer": range(32), "head": range(32)}
    statistics = "head_share", "head_cosine", "head_spearman"
    history = noise(along, "loss", "target_loss", "attention_loss", "log_eta", "log_beta", "cosine")
    history = xr.Dataset(history | noise(along | heads, *statistics, "attention_on_t"))
    tokens = {"row": prompt.output_rows, "key": range(length)}
    moments = {"step": sorted({0, int(history["loss"].argmin("step"))})}
    details = noise(moments | heads | tokens, "pattern", "target_grad", "attention_grad")
    ends = {"step": [0, steps]}
    controls = noise(ends | heads, *(f"{name}_p" for name in statistics)) | noise(ends, "cosine_p")
    controls = {name: 0.5 + x for name, x in controls.items()}
    controls |= noise(ends | {"control": range(19)}, "control_cosine")
    suffixes = [(step, *range(31, 50)) for step in range(steps + 1)]
    changes = tuple(Suffix(ids, tuple(f" word{i}" for i in ids), "") for ids in suffixes)
    return hw.Run(
        "", "gcg", {}, {}, (prompt,), changes, history, xr.Dataset(details), xr.Dataset(controls)
    )


def long_patterns(length=512):
    weights = np.tril(np.random.default_rng(0).random((12, 12, length, length), np.float32))
    coords = {"layer": range(12), "head": range(12), "row": range(length), "key": range(length)}
    return _prompt(length), xr.DataArray(weights / weights.sum(-1, keepdims=True), coords)
