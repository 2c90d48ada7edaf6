"""The benchmarks' official metrics, and their paired intervals.

Every metric is a ratio of two sums over questions, so one resampling serves them all.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from headwise.records.intervals import interval, resampled_counts
from headwise.viz.study_page import columns_of

Ratio = tuple[pd.Series, pd.Series | int]
"""Each question's part of the numerator, and of the denominator."""
COLUMNS = [
    "condition",
    "measure",
    "value",
    "low",
    "high",
    "change",
    "change_low",
    "change_high",
    "p",
    "n",
    "clusters",
]
_RESAMPLES = 2000


def hallusionbench(questions: pd.DataFrame, verdicts: pd.Series) -> dict[str, Ratio]:
    """A group counts only if every one of its questions in the file was answered."""
    right = verdicts.fillna(questions["needs_no_picture"]).astype(bool)
    truth = questions["truth"].astype(bool)

    def whole(kind: str) -> Ratio:
        groups = right.groupby(questions[kind].fillna(""))
        first = questions[kind].notna() & (groups.cumcount() == 0)
        counted = first & (groups.transform("size") == questions[f"{kind}_size"])
        return counted & groups.transform("all"), counted

    return {
        "aAcc": (right, 1),
        "qAcc": whole("pair"),
        "fAcc": whole("figure"),
        "easy_qAcc": whole("easy"),
        "hard_qAcc": whole("hard"),
        "yes_bias": ((right == truth).astype(int) - truth, 1),
        "false_positive_ratio": (~right & ~truth, ~right),
    }


def autohallusion(questions: pd.DataFrame, verdicts: pd.Series) -> dict[str, Ratio]:
    right, found = verdicts.fillna(False).astype(bool), accuracy(questions, verdicts)
    for synthetic, source in ((True, "synthetic"), (False, "real")):
        within = questions["synthetic"] == synthetic
        found[f"{source}_accuracy"] = right & within, within
        for existence, kind in ((True, "existence"), (False, "spatial")):
            part = within & (questions["existence"] == existence)
            found[f"{source}_{kind}_accuracy"] = right & part, part
    return found


def pope(questions: pd.DataFrame, verdicts: pd.Series) -> dict[str, Ratio]:
    right, truth = verdicts.fillna(False).astype(bool), questions["truth"].astype(bool)
    predicted = right == truth
    return accuracy(questions, verdicts) | {
        "precision": (right & truth, predicted),
        "recall": (right & truth, truth),
        "f1": (2 * (right & truth), predicted.astype(int) + truth),
        "yes_ratio": (predicted, 1),
    }


def accuracy(questions: pd.DataFrame, verdicts: pd.Series) -> dict[str, Ratio]:
    return {"accuracy": (verdicts.fillna(False).astype(bool), 1)}


METRICS = {"HallusionBench": hallusionbench, "AutoHallusion": autohallusion, "POPE": pope}


def compared(
    conditions: Mapping[str, Mapping[str, Ratio]], clusters: pd.Series, seed: int
) -> Iterator[dict[str, Any]]:
    """A row for each condition and measure, with its `change` from the first condition.

    Questions about one picture are resampled together, and all conditions share the resamples.
    """
    members, names = pd.factorize(clusters)
    weights = np.vstack([np.ones(len(names)), resampled_counts(len(names), _RESAMPLES, seed)])

    def by_cluster(part: pd.Series | int) -> np.ndarray:
        return np.bincount(members, np.broadcast_to(part, len(members)).astype(float))

    baseline: dict[str, tuple[np.ndarray, ...]] = {}
    for index, (condition, measures) in enumerate(conditions.items()):
        for measure, ratio in measures.items():
            above, below = map(by_cluster, ratio)
            with np.errstate(invalid="ignore"):
                draws = (weights @ above) / (weights @ below)
            n, least = int(np.count_nonzero(below)), -1 if measure == "yes_bias" else 0
            row = {"condition": condition, "measure": measure, **_ends("value", draws, n, least)}
            if not index:
                baseline[measure] = draws, above, below
            elif measure in baseline:
                plain, plain_above, plain_below = baseline[measure]
                row |= _ends("change", draws - plain, n, -1)
                if n and np.array_equal(below, plain_below):
                    row["p"] = _sign_test(above - plain_above)
            counted = np.count_nonzero(np.broadcast_to(ratio[1], len(members)))
            yield row | {"n": int(counted), "clusters": n}


def _sign_test(differences: np.ndarray) -> float:
    """Exact and two-sided. An interval is too hopeful where only a few answers changed."""
    changed = np.count_nonzero(differences)
    return float(binomtest(int((differences > 0).sum()), int(changed)).pvalue) if changed else 1.0


def _ends(name: str, draws: np.ndarray, clusters: int, least: float) -> dict[str, float]:
    """No interval where no resample differs: a width of zero would claim certainty."""
    resamples = draws[1:][np.isfinite(draws[1:])]
    varies = len(resamples) and np.ptp(resamples) > 1e-12
    low, high = interval(draws[0], resamples, clusters).clip(least, 1) if varies else [np.nan] * 2
    return dict(zip(columns_of(name), (draws[0], low, high), strict=True))
