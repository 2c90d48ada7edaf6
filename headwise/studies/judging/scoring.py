"""The benchmarks' official metrics, and their paired intervals.

Every metric is a ratio of two sums over questions, so one method serves them all.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from headwise.records.intervals import Sums, difference_interval, share_interval
from headwise.records.significance import agreeing, holm, sign_test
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
    "p_corrected",
    "n",
    "clusters",
]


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
    conditions: Mapping[str, Mapping[str, Ratio]], clusters: pd.Series
) -> Iterator[dict[str, Any]]:
    """A row for each condition and measure, with its `change` from the first condition.

    Questions about one picture are not independent, so each cluster's are summed.
    """
    members, _ = pd.factorize(clusters)

    def by_cluster(part: pd.Series | int) -> Sums:
        return np.bincount(members, np.broadcast_to(part, len(members))).astype(float)

    baseline: dict[str, tuple[Sums, Sums]] = {}
    for index, (condition, measures) in enumerate(conditions.items()):
        for measure, ratio in measures.items():
            sums = above, below = by_cluster(ratio[0]), by_cluster(ratio[1])
            ends = difference_interval(sums) if measure == "yes_bias" else share_interval(*sums)
            row: dict[str, Any] = {"condition": condition, "measure": measure}
            row |= zip(columns_of("value"), (_ratio(sums), *ends), strict=True)
            if not index:
                baseline[measure] = sums
            elif plain := baseline.get(measure):
                change = _ratio(sums) - _ratio(plain), *difference_interval(sums, plain)
                row |= zip(columns_of("change"), change, strict=True)
                if below.any() and np.array_equal(below, plain[1]):
                    row["p"] = sign_test(above - plain[0])
            counted = np.count_nonzero(np.broadcast_to(ratio[1], len(members)))
            yield row | {"n": int(counted), "clusters": int(np.count_nonzero(below))}


def corrected(summary: pd.DataFrame, families: Sequence[pd.Series]) -> pd.DataFrame:
    """With each p corrected for the others of its family, by Holm's method."""
    p = summary["p"].groupby(families).transform(holm)
    return agreeing(summary.assign(p_corrected=p), "change")


def _ratio(sums: tuple[Sums, Sums]) -> float:
    above, below = sums
    return float(above.sum() / below.sum()) if below.any() else np.nan
