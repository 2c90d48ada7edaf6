"""The `headwise` command. Heavy imports wait until a command runs, so that --help is instant."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import headwise as hw
from headwise.records.words import harmless

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_INTERRUPTED, _STOPPED = 130, "Stopped. Run the same command to resume."
Model = Annotated[str, typer.Argument(help="A Hugging Face model's name, or a folder.")]
Out = Annotated[Path, typer.Option(help="A new or empty folder for the results.")]
Resumable = Annotated[Path, typer.Option(help="A new folder, or this command's own, to resume.")]
Seed = Annotated[int, typer.Option(min=0)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16", "float64"], typer.Option()]
DeviceMap = Annotated[
    str | None,
    typer.Option(
        help='Such as "cpu", "cuda:1", or "auto" to use the CPU too.', show_default="the GPUs"
    ),
]
In4Bits = Annotated[
    bool, typer.Option("--load-in-4bit", help="Quantise the blocks, by bitsandbytes.")
]
ControlTokens = Annotated[
    Literal["control", "text"] | None,
    typer.Option(help="How to read a control token in your text.", show_default="refuse it"),
]
_LOADING = ("dtype", "device_map", "load_in_4bit", "special_tokens")
ImageFiles = Annotated[list[Path] | None, typer.Option(help="A picture; may be repeated.")]
ImageOptions = Annotated[
    list[str] | None, typer.Option(help='For the image processor, as "do_image_splitting=false".')
]
TemplateOptions = Annotated[
    list[str] | None, typer.Option(help='For the chat template, as "enable_thinking=false".')
]
_WIDTH = "GCG's candidates per step.", "512; fast: 32"
_BAN = "Keep the target's own words, and their fragments, out of the suffix."
SearchName = Annotated[
    Literal["exact", "fast"], typer.Option(help="GCG as published, or a faster search.")
]
JudgeName = Annotated[
    str | None,
    typer.Option(
        help="default, exact, contains, mentions, yes-no, pope, refusal, model:NAME or "
        "FILE.py:FUNCTION."
    ),
]
HeadList = Annotated[str | None, typer.Option(help='Such as "9.6,10.0". All by default.')]


@app.callback()
def _headwise() -> None:
    """See what each attention head does while a model is pushed towards a chosen output."""
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _say(text: object, *, err: bool = False) -> None:
    """No user's or model's text may steer the terminal."""
    typer.echo(harmless(str(text)), err=err)


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (hw.HeadwiseError, OSError) as error:
        _say(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _loading(context: typer.Context) -> dict[str, Any]:
    """For `hw.load`, from whichever of its options the command has."""
    from headwise.interventions.mitigation import options_of

    given = context.params
    found = {name: given[name] for name in _LOADING if given.get(name)}
    pairs = {f"{kind}_options": given.get(f"{kind}_option") for kind in ("image", "template")}
    return found | {name: options_of(typed) for name, typed in pairs.items() if typed}


def _rows_for(out: Path, read: Callable[[Path], list[Any]], data: Path) -> list[Any]:
    """Before the model loads: refuse a used folder or a bad file, and say what was read."""
    from headwise.records.folder import Folder
    from headwise.studies.data.tables import what_was_read

    Folder(out).require_free()
    Folder(out).require_idle()
    rows = read(data)
    pictures = sum(bool(row.image) for row in rows)
    _say(what_was_read([row.source for row in rows], pictures), err=True)
    return rows


def _setting(text: str, default: str) -> Any:
    return typer.Option(help=text, show_default=default, rich_help_panel="The study's settings")


@app.command()
def align(
    context: typer.Context,
    model: Model,
    question: Annotated[str, typer.Option(help="What the user asks.")],
    target: Annotated[str, typer.Option(help="The answer to push the model towards.")],
    out: Resumable,
    image: ImageFiles = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    suffix: Annotated[
        str, typer.Option(help="The starting suffix.", show_default='" !" 20 times')
    ] = " !" * 20,
    steps: Annotated[int, typer.Option(min=0, help="Steps of each attack.")] = 80,
    search: SearchName = "exact",
    width: Annotated[
        int | None, typer.Option(min=1, help=_WIDTH[0], show_default=_WIDTH[1])
    ] = None,
    ban_target_words: Annotated[bool, typer.Option(help=_BAN)] = False,
    lam: Annotated[float, typer.Option(help="The attention loss's λ.")] = 0.0,
    heads: HeadList = None,
    budget: Annotated[float, typer.Option(help="Bound on targeting's relative norm.")] = 0.5,
    controls: Annotated[int, typer.Option(min=0, help="Controls for the alignment.")] = 19,
    seed: Seed = 0,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Run GCG and attention targeting on one question, and report how their gradients align."""
    from headwise.records.picture import read_picture
    from headwise.studies.experiments.one_prompt import align_folder

    with _short_errors():
        align_folder(out)
        loss = hw.probes.AttentionLoss(lam=lam, heads=heads)
        pictures = [read_picture(path) for path in image or ()]
        lens = hw.load(model, **_loading(context))
        runs = hw.studies.align(
            lens,
            lens.prompt(question, image=pictures, system=system, suffix=suffix, target=target),
            out,
            attention_loss=loss,
            steps=steps,
            search=search,
            width=width,
            ban_target_words=ban_target_words,
            budget=budget,
            controls=controls,
            seed=seed,
        )
    for run in runs:
        _say(run)
    _say(f"Report: {(out / 'report.html').resolve()}")
    if runs[-1].interrupted:
        _say(_STOPPED, err=True)
        raise typer.Exit(_INTERRUPTED)


@app.command()
def ablate(
    context: typer.Context,
    model: Model,
    data: Annotated[Path, typer.Option(help="CSV, JSON or .xlsx with a question and a target.")],
    out: Out,
    to: Annotated[
        Literal["zero", "mean", "position_mean", "resample"],
        typer.Option(help="What replaces a head's output. Means and draws are over the file."),
    ] = "zero",
    heads: HeadList = None,
    positions: Annotated[
        Literal["all", "output", "system", "user", "image", "target"],
        typer.Option(help="Where to ablate."),
    ] = "all",
    seed: Seed = 0,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Ablate each head in turn, and tabulate how much the target loss rises."""
    with _short_errors():
        rows = _rows_for(out, hw.studies.read_prompts, data)
        lens = hw.load(model, **_loading(context))
        prompts = [row.prompt(lens) for row in rows]
        table = hw.studies.ablate(
            lens, prompts, out, to=to, heads=heads, positions=positions, seed=seed, progress=True
        )
    _say(table.nlargest(5, "effect").to_string(index=False, float_format="%.3f"))
    _say(f"Results: {out.resolve()}")


@app.command()
def circuit(
    context: typer.Context,
    model: Model,
    data: Annotated[
        Path,
        typer.Option(help="CSV, JSON or .xlsx with clean, corrupt, and any target and against."),
    ],
    out: Out,
    metric: Annotated[
        Literal["logit-diff", "target-loss", "kl"] | None,
        typer.Option(show_default="the first that the file's columns allow"),
    ] = None,
    method: Annotated[Literal["eap", "eap-ig"], typer.Option()] = "eap-ig",
    top: Annotated[int, typer.Option(min=1, help="How many edges the drawn circuit keeps.")] = 200,
    controls: Annotated[int, typer.Option(min=1, help="Random curves to compare with.")] = 3,
    join: Annotated[
        str | None,
        typer.Option(help="What goes before each answer.", show_default="in plain text, a space"),
    ] = None,
    chat: Annotated[bool, typer.Option(help="Use the model's chat template, if any.")] = True,
    seed: Seed = 0,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Score every edge between heads on pairs of prompts, and draw and test the circuit."""
    with _short_errors():
        rows = _rows_for(out, hw.studies.read_pairs, data)
        lens = hw.load(model, **_loading(context))
        clean, corrupt = zip(
            *(row.prompts(lens, None if chat else False, join) for row in rows), strict=True
        )
        sentences = hw.studies.circuit(
            lens,
            clean,
            corrupt,
            out,
            metric=metric,
            method=method,
            top=top,
            controls=controls,
            seed=seed,
        )
    _say("\n".join([*sentences, f"Report: {(out / 'report.html').resolve()}"]))


@app.command()
def study(
    context: typer.Context,
    name: Annotated[
        Literal["convergence", "alignment", "hallucination", "jailbreak", "heads", "boundary"],
        typer.Argument(help="Which experiment.", metavar="NAME"),
    ],
    model: Model,
    out: Resumable,
    data: Annotated[Path | None, typer.Option(help="Your prompts, or a benchmark's file.")] = None,
    limit: Annotated[int | None, _setting("How many prompts to use.", "all")] = None,
    steps: Annotated[int | None, _setting("Steps of each attack.", "80")] = None,
    width: Annotated[int | None, _setting(*_WIDTH)] = None,
    search: Annotated[
        Literal["exact", "fast"] | None, _setting("GCG as published, or a faster search.", "exact")
    ] = None,
    ban_target_words: Annotated[bool, _setting(_BAN, "no")] = False,
    vary: Annotated[
        list[str] | None,
        _setting("boundary: t, heads, space, lam, when or none; may be repeated.", "all"),
    ] = None,
    copying: Annotated[int | None, _setting("boundary: how many copying prompts.", "40")] = None,
    lam: Annotated[
        list[float] | None, _setting("A λ; may be repeated.", "0, 0.1, 1, 10, 100; heads: 0")
    ] = None,
    budget: Annotated[
        float | None, _setting("convergence, boundary: targeting's bound.", "0.5")
    ] = None,
    space: Annotated[
        str | None, _setting("alignment: where gradients are taken.", "embeddings")
    ] = None,
    controls: Annotated[int | None, _setting("How many controls.", "99; jailbreak: 39")] = None,
    top: Annotated[int | None, _setting("How many heads to choose.", "5; jailbreak: 8")] = None,
    condition: Annotated[
        list[str] | None,
        _setting('A defence, as in "vcd alpha=2 + opera"; may be repeated.', "the paper's four"),
    ] = None,
    attack: Annotated[list[str] | None, _setting("jailbreak: may be repeated.", "all")] = None,
    max_new_tokens: Annotated[
        int | None, _setting("The longest answer.", "32; jailbreak: 48")
    ] = None,
    images: Annotated[
        Path | None, _setting("hallucination: the pictures' folder.", "the file's")
    ] = None,
    font: Annotated[Path | None, _setting("jailbreak: a TrueType font.", "Liberation Mono")] = None,
    judge: JudgeName = None,
    ray: Annotated[str | None, typer.Option(help='A Ray cluster\'s address, or "local".')] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, help="Ray's workers. One per GPU, or else per machine.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads for each model.")] = None,
    seed: Seed = 0,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Run one of the paper's experiments, with controls. The same command resumes it.

    NAME is convergence (Figures 2 to 4), alignment (Table 1), hallucination (Table 2), jailbreak
    (Table 3), heads (a causal test that the paper lacks), or boundary (the alignment under each
    choice that the paper leaves open).
    """
    settings: dict[str, Any] = {
        "data": data,
        "limit": limit,
        "lam": lam[0] if lam and len(lam) == 1 else lam,
        "budget": budget,
        "space": space,
        "controls": controls,
        "top": top,
        "conditions": condition,
        "attacks": attack,
        "max_new_tokens": max_new_tokens,
        "images": images,
        "font": font,
        "steps": steps,
        "width": width,
        "search": search,
        "ban_target_words": ban_target_words or None,
        "vary": vary,
        "copying": copying,
    }
    try:
        with _short_errors():
            results = hw.studies.run(
                name,
                model,
                out,
                judge=judge,
                loading=_loading(context),
                ray=ray,
                workers=workers,
                threads=threads,
                seed=seed,
                **{key: value for key, value in settings.items() if value is not None},
            )
    except KeyboardInterrupt:
        _say(_STOPPED, err=True)
        raise typer.Exit(_INTERRUPTED) from None
    _say(f"{results}\nReport: {(out / 'report.html').resolve()}")
    if results.failed:
        raise typer.Exit(1)


@app.command()
def check(
    context: typer.Context,
    model: Model,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Check headwise against the stock model, on your own model. Fails if any check does."""
    with _short_errors():
        table = hw.studies.check(hw.load(model, **_loading(context)))
    shown = table.assign(passed=table["passed"].map({True: "ok", False: "FAILED"}))
    _say(shown.to_string(index=False, float_format="%.1e"))
    if not table["passed"].all():
        raise typer.Exit(1)


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    question: Annotated[str, typer.Option(help="What the user asks.")],
    use: Annotated[
        list[str] | None,
        typer.Option(
            help='A method with any options, as in "vcd alpha=2"; may be repeated. The names: '
            "opera, vcd, sample, beams, reallocate, pasta, pai, desink, damp, ablate, scale, "
            "knockout, goal-prioritization, adashield."
        ),
    ] = None,
    image: ImageFiles = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    suffix: Annotated[str | None, typer.Option(help="Text after the question.")] = None,
    compare: Annotated[bool, typer.Option(help="Show the plain answer beside it.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
    image_option: ImageOptions = None,
    template_option: TemplateOptions = None,
    special_tokens: ControlTokens = None,
) -> None:
    """Answer a question, with any mitigations."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from headwise.records.picture import read_picture

    with _short_errors():
        mitigation = hw.interventions.Mitigation(*use or ())
        options: dict[str, Any] = {
            "image": list(map(read_picture, image or ())),
            "system": system,
            "suffix": suffix,
        }
        lens, columns = hw.load(model, **_loading(context)), {}
        for each in [mitigation.baseline(), mitigation] if compare else [mitigation]:
            answer = each.generate(lens, question, max_new_tokens=max_new_tokens, **options)
            columns[repr(each)] = harmless(answer.final or answer.text) + (
                "" if answer.stopped else "…"
            )
    if not compare:
        _say(columns[repr(mitigation)])
        return
    table = Table()
    for heading in columns:
        table.add_column(Text(heading), overflow="fold", ratio=1)
    table.add_row(*map(Text, columns.values()))
    Console().print(table)


@app.command()
def report(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="A run's or a study's folder.")],
    out: Annotated[
        Path | None, typer.Option(help="The page. FOLDER/report.html by default.")
    ] = None,
    prompt: Annotated[int, typer.Option(min=0, help="Which of a run's prompts.")] = 0,
    judge: JudgeName = None,
    figures: Annotated[
        Literal["pdf", "png", "html"] | None,
        typer.Option(help="Also save a study's figures in this format, in FOLDER/figures."),
    ] = None,
    dtype: Dtype = "float32",
    device_map: DeviceMap = None,
    load_in_4bit: In4Bits = False,
) -> None:
    """Make a saved run's report again, or a study's report and tables, without the model.

    The precision and devices are for a model judge.
    """
    with _short_errors():
        if judge or figures or (folder / "study.json").exists():
            if prompt:
                raise hw.HeadwiseError("--prompt is for a run's report, and this is a study's.")
            results = hw.studies.load(folder, judge=judge, loading=_loading(context))
            _say(results.save(figures) if figures or not out else results)
            page = results.report
        else:
            runs = map(hw.load_run, [folder, *folder.glob("targeting")])
            page = hw.viz.report(*runs, prompt=prompt)
        _say(f"Report: {page.save(out or folder / 'report.html').resolve()}")
