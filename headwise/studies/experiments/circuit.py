"""From pairs of prompts to edge scores, a faithfulness curve and a picture."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

import xarray as xr

from headwise import circuits, probes, viz
from headwise.core.lens import Lens
from headwise.core.provenance import provenance
from headwise.records.errors import require_choice, require_count
from headwise.records.folder import Folder, as_json
from headwise.records.prompt import Prompt
from headwise.records.verdicts import counted
from headwise.studies.data.csv_output import as_csv
from headwise.viz.study_page import Section, study_page

METRICS = {"logit-diff": probes.LogitDiff(), "target-loss": probes.TargetLoss(), "kl": probes.KL()}
_LISTED = 15


def circuit(
    lens: Lens,
    clean: Sequence[Prompt],
    corrupt: Sequence[Prompt],
    out: str | PathLike[str],
    *,
    metric: str | probes.Loss | None = None,
    method: Literal["eap", "eap-ig"] = "eap-ig",
    top: int = 200,
    controls: int = 3,
    seed: int = 0,
    progress: bool = True,
) -> list[str]:
    """Write the scores, the curve and the circuit of the `top` edges, and say what they show.

    The metric is by default the logit difference where prompts have `against`, else the target loss
    where they have a target, and else KL.
    """
    require_count("top", top)
    require_count("controls", controls)
    folder, clean, corrupt = Folder(out), lens.as_prompts(clean), lens.as_prompts(corrupt)
    if metric is None:
        answered = "target-loss" if any("target" in p.spans for p in clean) else "kl"
        metric = answered if all(p.against is None for p in clean) else "logit-diff"
    if isinstance(metric, str):
        require_choice("metric", metric, METRICS)
        metric = METRICS[metric]
    task = lens, clean, corrupt, metric
    folder.require_free()
    with folder.locked():
        folder.require_free()  # another process may have just finished
        scores = circuits.edges(*task, method=method, progress=progress)
        settings = {**scores.attrs, "top": top, "controls": controls, "seed": seed}
        known = provenance(lens)
        chosen = circuits.top(scores, min(top, int(scores.count())))
        edges = circuits.table(chosen)
        # These are written first, since the curve takes far longer.
        folder.write(
            {
                "scores.nc": scores.to_netcdf(engine="h5netcdf"),
                "circuit.csv": as_csv(edges),
                "settings.json": as_json(settings | known),
            }
        )
        value = float(circuits.evaluate(*task, chosen, progress=progress).mean())
        curve = circuits.faithfulness(
            *task, scores, controls=controls, seed=seed, progress=progress
        )
        views = {"faithfulness": viz.faithfulness(curve)}
        views |= {"circuit": viz.circuit(chosen)} if len(edges) else {}
        sentences = _sentences(scores, len(edges), value, curve)
        largest = edges.head(_LISTED).assign(
            score=edges["score"].head(_LISTED).map("{:+.3g}".format)
        )
        sections = [
            Section("The circuit", "Edges that are drawn wider matter more.", figures=views),
            Section("Its largest edges", "circuit.csv has them all.", largest),
        ]
        name = known["model"]
        facts = [("Settings", settings | {"model": name})]
        page = study_page(
            f"A circuit in {Path(name).name or 'a model'}", sentences, sections, facts
        )
        points = (
            curve["faithfulness"]
            .to_dataset("ranking")
            .assign(random=curve["random"].mean("control"))
        )
        folder.write(
            {
                "faithfulness.csv": as_csv(points.to_dataframe().reset_index()),
                **{
                    f"{n}{kind}": v.formats[kind]()
                    for n, v in views.items()
                    for kind in (".svg", ".png")
                },
                "report.html": page.html.encode(),
            }
        )
    return sentences


def _sentences(scores: xr.DataArray, kept: int, value: float, curve: xr.Dataset) -> list[str]:
    full, empty = float(curve["full"]), float(curve["empty"])
    return [
        f"On {counted(scores.attrs['pairs'], 'pair')}, the mean of {scores.attrs['metric']} is "
        f"{full:.4g} on the clean prompts and {empty:.4g} on the corrupt ones.",
        f"After pruning, the circuit has {kept:,} of the {int(scores.count()):,} edges. It gives "
        f"{value:.4g}, so its faithfulness is {(value - empty) / (full - empty):.2f}.",
        f"Over circuits of every size, CPR is {curve['cpr']:.2f} and CMD {curve['cmd']:.2f}. "
        f"Random edges give {curve['random_cpr'].mean():.2f} and {curve['random_cmd'].mean():.2f}.",
        "The edges were chosen and tested on the same pairs, so expect less on others.",
    ]
