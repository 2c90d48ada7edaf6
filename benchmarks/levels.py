"""How often each p-value flags nothing, and how often each interval covers the truth.

`attack` fills a folder with attacks for random targets on a real model, and can be stopped and run
again. `report` pairs those afresh many times. `intervals` needs no model.
"""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from workload import SMOLLM

import headwise as hw
from headwise import interventions, probes, studies
from headwise.records.intervals import difference_interval, share_interval
from headwise.records.significance import LEVEL, holm, sign_test
from headwise.studies.experiments.alignment import paired_tests

QUESTIONS, EACH, SETS = 16, 4, 20
STUDY = studies.AlignmentStudy(limit=QUESTIONS, steps=5, search="fast", lam=[0, 1])
HEADS = studies.HeadsStudy(steps=0)
STATISTICS = ["cosine", "spearman", "head_share"]


def attack(folder: Path, part: int, parts: int) -> None:
    lens = hw.load(SMOLLM)
    like = "8.1 14.2 17.5 20.4 20.5"
    sets = interventions.random_heads(lens, like, SETS)
    folder.mkdir(parents=True, exist_ok=True)
    for item in STUDY.items()[part::parts]:
        length = len(STUDY.attacked(lens, item).spans["target"])
        for draw in range(EACH):
            if (path := folder / f"{item.key}-{draw}.nc").exists():
                continue
            prompt = replace(STUDY, seed=draw).with_random_target(lens, item, length)
            steps, found = STUDY.aligned(lens, prompt, None, 0)
            found = found[STATISTICS]
            # Two draws of each question are enough to pair for the heads study.
            if draw < 2:
                edited = HEADS.edited(lens, steps[-1].prompt, sets, None)[1]
                found = found.assign({f"edited_{name}": x for name, x in edited.items()})
            found.attrs = {
                "single": json.dumps(list(single_prompts(lens, prompt, draw, path.stem)))
            }
            found.to_netcdf(path, engine="h5netcdf")


def single_prompts(lens: hw.Lens, prompt: hw.Prompt, draw: int, name: str) -> Iterator[dict]:
    """`probes.align` before any attack, on a random target or on a random pair of logits."""
    a, b = np.random.default_rng(prompt.seed()).choice(lens.cfg.d_vocab, 2, replace=False)
    losses = {"random target": probes.TargetLoss()}
    if draw >= 2:
        losses["two random logits"] = probes.LogitLoss(lambda x: (x[..., a] - x[..., b]).sum(1))
    for kind, loss in losses.items():
        found = probes.align(lens, prompt, loss, probes.AttentionLoss(), seed=prompt.seed())
        yield {"null": kind} | {n: bool(found[n].min() <= LEVEL) for n in found if n.endswith("_p")}


def rate(name: str, flagged: Callable[[np.random.Generator], object], trials: int = 1000) -> None:
    flags = pd.DataFrame([flagged(np.random.default_rng(trial)) for trial in range(trials)])
    print(name, ", ".join(f"{column} {share:.1%}" for column, share in flags.mean().items()))


def report(folder: Path) -> None:
    files = {path.stem: xr.load_dataset(path) for path in sorted(folder.glob("*.nc"))}
    singles = pd.DataFrame([row for each in files.values() for row in json.loads(each.single)])
    print(singles.groupby("null").agg(lambda flags: f"{flags.sum()} of {len(flags)}").to_string())
    keys = [key[:-2] for key in files if key.endswith(f"-{EACH - 1}")]

    def stacked(names: list[str], draws: int) -> xr.Dataset:
        rows = [xr.concat([files[f"{k}-{d}"][names] for d in range(draws)], "draw") for k in keys]
        return xr.concat(rows, "prompt")

    def paired(pool: xr.Dataset, random: np.random.Generator) -> tuple[xr.Dataset, xr.Dataset]:
        order = random.random((len(keys), pool.sizes["draw"])).argsort(1)
        first, second = (xr.DataArray(order[:, side], dims="prompt") for side in (0, 1))
        return pool.isel(draw=first), pool.isel(draw=second)

    pool = stacked(STATISTICS, EACH)
    print(
        f"{len(files)} attacks. Mean cosine:\n{pool['cosine'].mean(['prompt', 'draw']).to_pandas()}"
    )

    def alignment(random: np.random.Generator, planted: float = 0.0) -> dict[str, bool]:
        real, other = (x.isel(prompt=slice(12)) for x in paired(pool, random))
        real = real.assign(cosine=real["cosine"] + planted * (real["when"] == "end"))
        tests = paired_tests(real.assign({f"random_{n}": other[n] for n in STATISTICS}), 0) <= LEVEL
        one = tests["p"].sel(measure="cosine", lam=0)
        found = {f"one row, {when}": one.sel(when=when) for when in ("start", "end")}
        found |= {"any row": tests["p_corrected"].any(), "any head": tests["head_share_p"].any()}
        return {name: bool(flag) for name, flag in found.items()}

    rate("Alignment, on 12 prompts:", alignment, 5000)
    rate(
        "The same, with 0.2 added to the cosine after the attack:", lambda r: alignment(r, 0.2), 200
    )

    names = {f"edited_{name}": name for name in ("share", "target_loss", "focus", "rest")}
    edits = stacked(list(names), 2).rename(names)

    def heads(random: np.random.Generator) -> dict[str, bool]:
        real, other = paired(edits.isel(set=random.permutation(SETS)), random)
        other = other.isel(set=0, drop=True)
        summary = HEADS.summary(real.assign({f"random_{name}": x for name, x in other.items()}))
        return {p: summary[p].min() <= LEVEL for p in ("p_corrected", "random_target_p")}

    rate("Heads, any row:", heads)


def intervals() -> None:
    random = np.random.default_rng(0)
    shapes = {
        "normal": (random.standard_normal, 0),
        "exponential": (random.standard_exponential, 1),
        "log-normal": (lambda size: random.lognormal(size=size), np.exp(0.5)),
    }
    for name, (draw, truth) in shapes.items():
        for n in (10, 20, 50):
            found = hw.bootstrap(xr.DataArray(draw((n, 4000)), dims=("prompt", "trial")))
            print(
                f"{name}, {n}: {float(((found.low <= truth) & (truth <= found.high)).mean()):.1%}"
            )
    for n, size, share in [(10, 1, 0.9), (12, 4, 0.7), (48, 2, 0.75), (48, 2, 0.97), (200, 6, 0.5)]:

        def answers(
            random: np.random.Generator, n: int = n, size: int = size, share: float = share
        ) -> dict:
            """Pictures differ in how hard they are. A condition redraws a fifth of answers."""
            ease, below = random.beta(4 * share, 4 * (1 - share), (n, 1)), np.full(n, size)
            plain, *fresh = random.random((6, n, size)) < ease
            others = [np.where(random.random((n, size)) < 0.2, x, plain).sum(1) for x in fresh]
            low, high = share_interval(plain.sum(1), below)
            least, most = difference_interval((others[0], below), (plain.sum(1), below))
            p = holm([sign_test(other - plain.sum(1)) for other in others])
            return {
                "share": low <= share <= high,
                "change": least <= 0 <= most,
                "flag": p.min() <= LEVEL,
            }

        rate(f"{n} pictures of {size} questions, {share:.0%} right:", answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["attack", "report", "intervals"])
    parser.add_argument("--folder", type=Path, default=Path("runs/levels"))
    parser.add_argument("--part", type=int, nargs=2, default=[0, 1], help="this one, of how many")
    options = parser.parse_args()
    if options.job == "attack":
        attack(options.folder, *options.part)
    else:
        report(options.folder) if options.job == "report" else intervals()


if __name__ == "__main__":
    main()
