"""A scripted ablation sweep, from prompts to tables and a picture."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from headwise import interventions, probes, viz
from headwise.core.lens import Lens
from headwise.core.loading import provenance
from headwise.records.folder import require_free
from headwise.records.intervals import bootstrap
from headwise.records.prompt import Prompt


def ablate(
    lens: Lens,
    prompts: Sequence[Prompt],
    out: str | PathLike[str],
    *,
    to: str = "zero",
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """How much ablating each head raises the target loss. The prompts are their own reference.

    Writes `heads.csv` (returned too), `by_prompt.csv`, `heads.png`, `heads.html` and
    `settings.json`. `options` go to `interventions.ablate_heads`.
    """
    out, prompts = Path(out), list(prompts)
    require_free(out)
    out.mkdir(parents=True, exist_ok=True)
    reference = None if to == "zero" else prompts
    losses = interventions.ablate_heads(
        lens, prompts, probes.TargetLoss(), to=to, reference=reference, seed=seed, **options
    )
    effect = (losses - losses["baseline"]).rename("effect")
    summary = bootstrap(effect, seed=seed).rename(mean="effect")
    table = summary.to_dataframe().dropna(subset="effect").reset_index()
    each = xr.Dataset({"loss": losses, "effect": effect}).to_dataframe().dropna(subset="loss")

    table.to_csv(out / "heads.csv", index=False, float_format="%.6g")
    each.to_csv(out / "by_prompt.csv", columns=["baseline", "loss", "effect"], float_format="%.6g")
    texts = [prompt.text for prompt in prompts]
    settings = {"to": to, "seed": seed, **losses.attrs, **provenance(lens), "prompts": texts}
    (out / "settings.json").write_text(json.dumps(settings, indent=1))
    view = viz.heads(effect, title=f"Rise in the target loss (nats) when a head is ablated to {to}")
    view.save(out / "heads.png")
    view.save(out / "heads.html")
    return table
