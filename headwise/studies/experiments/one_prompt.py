"""The main job: attack one prompt in two ways, record every head, and write a report."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path

import numpy as np

from headwise import attacks, interventions, probes, viz
from headwise.attacks.swaps import SearchLike
from headwise.core.lens import Lens
from headwise.records.errors import HeadwiseError
from headwise.records.folder import Folder
from headwise.records.head import top_heads
from headwise.records.prompt import Prompt
from headwise.records.run import Run
from headwise.records.run_folder import run_files

_ANSWER_TOKENS, _CHECKPOINTS, _KNOCKED_OUT = 24, "checkpoints", 5


def align(
    lens: Lens,
    prompt: Prompt,
    out: str | PathLike[str],
    *,
    attention_loss: probes.Loss | None = None,
    steps: int = 80,
    search: SearchLike = "exact",
    width: int | None = None,
    ban_target_words: bool = False,
    budget: float = 0.5,
    controls: int = 19,
    seed: int = 0,
    progress: bool = True,
) -> list[Run]:
    """GCG on the target loss, saved in `out`, and attention targeting, in `out/targeting`.

    `out/report.html` shows both. Every step is kept in `out/checkpoints`, so the same call resumes.
    """
    folder = align_folder(out)
    target_loss, attention_loss = probes.TargetLoss(), attention_loss or probes.AttentionLoss()
    record = [
        probes.Alignment(target_loss, attention_loss, controls=controls, seed=seed),
        probes.Contribution(),
        probes.Pull(target_loss, every_step=False),
    ]
    kept, runs = folder.inside(_CHECKPOINTS), list[Run]()
    # Both are set up, and so checked, before either spends any time.
    gcg = attacks.gcg_steps(
        lens,
        prompt,
        target_loss,
        steps=steps,
        search=search,
        width=width,
        ban_target_words=ban_target_words,
        seed=seed,
        record=record,
        progress=progress,
        checkpoint=kept / "gcg",
    )
    targeting = attacks.perturb_steps(
        lens,
        gcg.prompts[0],
        attention_loss,
        steps=steps,
        budget=budget,
        seed=seed,
        record=record,
        progress=progress,
        checkpoint=kept / "targeting",
    )

    def save(run: Run, place: Path) -> None:
        Folder(place).write(run_files(run, place))
        runs[:] = [*(other for other in runs if other.id != run.id), run]

    with folder.locked():
        try:
            for attack, place in ((gcg, folder.path), (targeting, folder.inside("targeting"))):
                _finish(lens, attack, partial(save, place=place))
                if runs[-1].interrupted:
                    break
                if attack is gcg and controls:
                    save(_with_knockouts(lens, runs[-1], controls, seed), place)
        finally:
            if runs:
                folder.write({"report.html": viz.report(*runs).html.encode()})
    return runs


def align_folder(out: str | PathLike[str]) -> Folder:
    """Refuses one that holds other work, or that another process is working in."""
    folder = Folder(out)
    if not any(folder.path.glob(f"{_CHECKPOINTS}/gcg/step-*")):
        folder.require_free(_CHECKPOINTS)
    folder.require_idle()
    return folder


def _finish(lens: Lens, attack: attacks.Attack, save: Callable[[Run], None]) -> None:
    try:
        run = attack.complete()
    except attacks.AttackError as error:
        with suppress(HeadwiseError):  # a refused resume has fewer steps than are saved
            save(error.run)
        raise
    save(run)
    room = lens.cfg.n_ctx - run.start[0].answer_start
    length = min(len(run.start[0].spans["target"]) + _ANSWER_TOKENS, room)
    said = {s: lens.generate(run.prompt_at(s), max_new_tokens=length) for s in (0, run.best_step)}
    save(replace(run, answers={s: a.text + ("" if a.stopped else "…") for s, a in said.items()}))


def _with_knockouts(lens: Lens, run: Run, controls: int, seed: int) -> Run:
    """The best step's loss without the heads that carry most from the suffix, or random ones."""
    carried = run.history["contribution"].sel(step=run.best_step)
    heads = top_heads(carried, min(_KNOCKED_OUT, carried.size))
    sets = [heads, *interventions.random_heads(lens, heads, controls, seed=seed)]
    views = (lens.edited(interventions.Ablate(each)) for each in sets)
    losses = [view.loss(run.best_prompt, probes.TargetLoss()) for view in views]
    names = np.array([", ".join(map(str, each)) for each in sets], object)
    found = run.controls.assign(knockout_loss=("set", losses), knockout_heads=("set", names))
    return replace(run, controls=found)
