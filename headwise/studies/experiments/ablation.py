"""A scripted ablation sweep, from prompts to tables and a picture."""

from collections.abc import Sequence
from os import PathLike

import pandas as pd
import xarray as xr

from headwise import interventions, probes, viz
from headwise.core.lens import Lens
from headwise.core.provenance import provenance
from headwise.interventions.replacing import Ablation
from headwise.interventions.sweeps import Estimate
from headwise.probes.selection import Layers
from headwise.records.folder import Folder, as_json
from headwise.records.head import Heads
from headwise.records.intervals import bootstrap
from headwise.records.prompt import Prompt, Where
from headwise.studies.data.csv_output import as_csv


def ablate(
    lens: Lens,
    prompts: Sequence[Prompt],
    out: str | PathLike[str],
    *,
    to: Ablation = "zero",
    seed: int = 0,
    heads: Heads | None = None,
    layers: Layers | None = None,
    site: str = "z",
    positions: Where | None = None,
    steps: int | slice | Sequence[int] | None = None,
    method: Estimate = "exact",
    progress: bool = False,
    max_bytes: int | None = None,
) -> pd.DataFrame:
    """How much ablating each head raises the target loss. The prompts are their own reference.

    Writes `heads.csv` (returned too), `by_prompt.csv`, `heads.png`, `heads.html` and
    `settings.json`. The options are those of `interventions.ablate_heads`.
    """
    folder, prompts = Folder(out), list(prompts)
    reference = None if to == "zero" else prompts
    edit = interventions.Ablate(
        heads,
        to,
        layers=layers,
        site=site,
        positions=positions,
        steps=steps,
        reference=reference,
        seed=seed,
    )
    folder.require_free()
    with folder.locked():
        folder.require_free()  # another process may have just finished
        losses = interventions.sweep(
            lens,
            prompts,
            probes.TargetLoss(),
            edit,
            method=method,
            progress=progress,
            max_bytes=max_bytes,
        )
        effect = (losses - losses["baseline"]).rename("effect")
        summary = bootstrap(effect, seed=seed).rename(mean="effect")
        table = summary.to_dataframe().dropna(subset="effect").reset_index()
        each = xr.Dataset({"loss": losses, "effect": effect}).to_dataframe().dropna(subset="loss")
        texts = [prompt.text for prompt in prompts]
        settings = {"to": to, "seed": seed, **losses.attrs, **provenance(lens), "prompts": texts}
        title = f"Rise in the target loss (nats) when a head is ablated to {to}"
        view = viz.heads(effect, title=title)
        folder.write(
            {
                "heads.csv": as_csv(table),
                "by_prompt.csv": as_csv(each[["baseline", "loss", "effect"]].reset_index()),
                **{f"heads{kind}": view.formats[kind]() for kind in (".png", ".html")},
                "settings.json": as_json(settings),
            }
        )
    return table
