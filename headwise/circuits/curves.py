"""How much of the model's behaviour a circuit keeps, as it grows."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from headwise.circuits.pairs import Pairs
from headwise.circuits.running import values_of
from headwise.core.lens import Lens, Prompts
from headwise.interventions.metrics import Metric
from headwise.records.edges import as_edges, top
from headwise.records.errors import HeadwiseError, require_count
from headwise.records.prompt import Where

SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_RANKINGS = ("magnitude", "highest")


def faithfulness(
    lens: Lens,
    clean: Prompts,
    corrupt: Prompts,
    metric: Metric,
    scores: xr.DataArray,
    *,
    shares: Sequence[float] = SHARES,
    controls: int = 3,
    seed: int = 0,
    rows: Where = "output",
    progress: bool = True,
    max_bytes: int | None = None,
) -> xr.Dataset:
    """The faithfulness of the `top` edges at each of `shares`, beside that of random edges.

    It is (circuit − `empty`) / (`full` − `empty`), in the metric's means. `faithfulness` has a
    curve for each `ranking`, and `random` one for each of `controls` random orders of the edges.
    `cpr` is the area under the curve of the highest scores, and `cmd` the area between 1 and the
    curve of the largest in size. `random_cpr` and `random_cmd` are the controls'. Areas are NaN
    for a curve that stops short of the whole graph.
    """
    require_count("controls", controls)
    require_count("seed", seed, least=0)
    if not (shares := sorted(set(shares))) or not 0 < shares[0] <= shares[-1] <= 1:
        raise HeadwiseError(f"shares must lie above 0 and up to 1, not {shares!r}.")
    pairs, scores = Pairs(lens, clean, corrupt, metric, rows, max_bytes), as_edges(scores)
    graph, draw = pairs.graph, np.random.default_rng(seed)
    if not np.array_equal(graph.mask(scores), graph.exists):
        raise HeadwiseError("A curve needs a score for every edge of the model, not a circuit.")
    counts = [int(share * graph.exists.sum()) for share in shares]
    noises = [scores * 0 + draw.random(scores.shape) for _ in range(controls)]
    orders = [*((scores, by) for by in _RANKINGS), *((noise, "highest") for noise in noises)]
    masks = [graph.exists, np.zeros_like(graph.exists)]
    masks += [
        graph.exists if count == graph.exists.sum() else graph.mask(top(x, count, by=by))  # type: ignore[arg-type]
        for x, by in orders
        for count in counts
    ]
    distinct = {mask.tobytes(): mask for mask in masks}  # pruning empties many of the random ones
    values = values_of(pairs, list(distinct.values()), progress).mean("prompt").values
    means = dict(zip(distinct, values.tolist(), strict=True))
    full, empty, *rest = (means[mask.tobytes()] for mask in masks)
    if abs(full - empty) <= lens.cfg.rounding * max(abs(full), abs(empty)):
        raise HeadwiseError(
            f"The metric is {full:.4g} on the clean prompts and {empty:.4g} on the corrupt ones, "
            "so there is no difference for a circuit to keep."
        )
    curves = (np.reshape(rest, (len(orders), -1)) - empty) / (full - empty)
    (by_size, highest), random = curves[:2], curves[2:]

    def area(heights: np.ndarray) -> np.ndarray:
        return np.trapezoid(heights, shares) * (1 if shares[0] < shares[-1] == 1 else np.nan)

    variables = {
        "faithfulness": (("ranking", "share"), curves[:2]),
        "random": (("control", "share"), random),
        "cpr": area(highest),
        "cmd": area(abs(1 - by_size)),
        "random_cpr": ("control", area(random)),
        "random_cmd": ("control", area(abs(1 - random))),
        "full": full,
        "empty": empty,
    }
    coords = {"ranking": list(_RANKINGS), "share": shares, "edges": ("share", counts)}
    return xr.Dataset(variables, coords, {"pairs": len(pairs.clean)})
