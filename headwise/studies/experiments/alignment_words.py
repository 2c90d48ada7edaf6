"""The alignment study's first lines."""

from collections.abc import Iterator

import pandas as pd
import xarray as xr

from headwise.records.significance import LEVEL
from headwise.records.verdicts import Agreement, Direction, beside_the_paper
from headwise.viz.findings import largest_heads, named_heads

_NAMES = {"cosine": "the cosine", "spearman": "the rank correlation of their sizes (Spearman)"}
WHEN = {"start": "at the start", "end": "after the attack"}


def _lambdas(rows: pd.DataFrame) -> str:
    return "λ = " + ", ".join(f"{lam:g}" for lam in rows["lam"])


def _spread(values: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{x:z.2f}" for x in (values.min(), values.max())))


def directions(gradients: pd.DataFrame, *, paired: bool) -> Iterator[str]:
    """After the attack, and then at the start."""
    cosines = gradients[gradients["measure"] == "cosine"]
    for when, rows in reversed(list(cosines.groupby("when", sort=False))):
        parts = []
        for _, alike in rows.groupby(rows["value"].map(lambda x: str(Agreement.of(x))), sort=False):
            agreement = Agreement.of(alike["value"].iloc[0])
            cosine = f" (cosine {_spread(alike['value'])})"
            shown = "" if agreement.direction is Direction.UNDEFINED else cosine
            parts.append(f"{agreement}{shown} at {_lambdas(alike)}")
        text = (
            f"{WHEN[str(when)].capitalize()}, the gradients of the target loss and the attention "
        )
        text += f"loss {'; and '.join(parts)}."
        if rows["value"].notna().any():
            text += f" The highest is {beside_the_paper(rows['value'].max())}."
            text += f" Random targets give {_spread(rows['random_target'])}." if paired else ""
        yield text


def differences(gradients: pd.DataFrame) -> str:
    clear = gradients[gradients["p_corrected"] <= LEVEL]
    allowing = f"Allowing for all {len(gradients)} rows,"
    if clear.empty:
        return f"{allowing} neither statistic differs clearly from that of random targets."
    groups = clear.groupby(["measure", "when", clear["excess"] > 0], sort=False)
    parts = [
        f"{_NAMES[measure]} {WHEN[when]} stands out {'above' if higher else 'below'} that of "
        f"random targets at {_lambdas(rows)}"
        for (measure, when, higher), rows in groups
    ]
    return f"{allowing} {'; '.join(parts)}."


def heads(shares: xr.Dataset, *, tested: bool) -> str:
    last = shares.isel(when=-1, lam=0)
    when = f"{WHEN[last['when'].item()]} at λ = {last['lam'].item():g}"
    text = f"The heads with the largest shares of the cosine {when} are "
    text += f"{largest_heads(last['head_share']) or 'undefined'}."
    if not tested:
        return text
    excess = (shares["head_share"] - shares["random_head_share"]).where(
        shares["head_share_p"] <= LEVEL
    )
    if excess.isnull().all():
        return f"{text} No head differs clearly from random targets, in any map."
    sides = {
        "above": excess.where(excess > 0).max(("when", "lam")),
        "below": excess.where(excess < 0).min(("when", "lam")),
    }
    for side, values in sides.items():
        if named := named_heads(values):
            text += f" These stand out {side} random targets in some map, by: {named}."
    return text
