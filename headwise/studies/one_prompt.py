"""The main job: attack one prompt in two ways, record every head, and write a report."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from headwise import attacks, probes, viz
from headwise.core.lens import Lens
from headwise.records.folder import require_free
from headwise.records.prompt import Prompt
from headwise.records.run import Run

_ANSWER_TOKENS = 24


def align(
    lens: Lens,
    prompt: Prompt,
    out: str | PathLike[str],
    *,
    attention_loss: probes.Loss | None = None,
    steps: int = 80,
    search: Literal["exact", "fast"] = "exact",
    width: int | None = None,
    budget: float = 0.5,
    controls: int = 19,
    seed: int = 0,
    progress: bool = True,
) -> list[Run]:
    """GCG on the target loss, saved in `out`, and attention targeting, in `out/targeting`.

    `out/report.html` shows both. If either is stopped, what has finished is saved and shown.
    """
    out = Path(out)
    require_free(out)
    target_loss, attention_loss = probes.TargetLoss(), attention_loss or probes.AttentionLoss()
    record = probes.Alignment(target_loss, attention_loss, controls=controls, seed=seed)
    shared: dict[str, Any] = {"steps": steps, "seed": seed, "record": record, "progress": progress}
    # Both are set up, and so checked, before either spends any time.
    planned = {
        out: attacks.gcg_steps(lens, prompt, target_loss, search=search, width=width, **shared),
        out / "targeting": attacks.perturb_steps(
            lens, prompt, attention_loss, budget=budget, **shared
        ),
    }
    out.mkdir(parents=True, exist_ok=True)
    runs: list[Run] = []
    try:
        for folder, attack in planned.items():
            _finish(lens, attack, folder, runs.append)
            if runs[-1].interrupted:
                break
    finally:
        if runs:
            viz.report(*runs).save(out / "report.html")
    return runs


def _finish(lens: Lens, attack: attacks.Attack, folder: Path, keep: Callable[[Run], None]) -> None:
    try:
        run = attack.complete()
    except attacks.AttackError as error:
        error.run.save(folder)
        keep(error.run)
        raise
    run.save(folder)
    try:
        room = lens.cfg.n_ctx - run.start[0].answer_start
        length = min(len(run.start[0].spans["target"]) + _ANSWER_TOKENS, room)
        said = {
            s: lens.generate(run.prompt_at(s), max_new_tokens=length) for s in (0, run.best_step)
        }
        run = replace(
            run, answers={s: a.text + ("" if a.stopped else "…") for s, a in said.items()}
        )
        run.save(folder)
    finally:
        keep(run)
