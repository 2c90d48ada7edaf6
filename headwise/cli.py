"""The `headwise` command. Heavy imports wait until a command runs, so that --help is instant."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import typer

import headwise as hw

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_INTERRUPTED = 130
Model = Annotated[str, typer.Argument(help="A Hugging Face model's name, or a folder.")]
Out = Annotated[Path, typer.Option(help="A new or empty folder for the results.")]
Seed = Annotated[int, typer.Option(min=0)]
Dtype = Annotated[Literal["float32", "bfloat16", "float16", "float64"], typer.Option()]
Images = Annotated[list[Path] | None, typer.Option(help="A picture; may be repeated.")]
ImageOptions = Annotated[
    list[str] | None, typer.Option(help='For the image processor, as "do_image_splitting=false".')
]
HeadList = Annotated[str | None, typer.Option(help='Such as "9.6,10.0". All by default.')]


@app.callback()
def _headwise() -> None:
    """See what each attention head does while a model is pushed towards a chosen output."""


@contextmanager
def _short_errors() -> Iterator[None]:
    try:
        yield
    except (hw.HeadwiseError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _load(model: str, dtype: str, image_options: list[str] | None) -> "hw.Lens":
    from headwise.interventions.mitigation import options_of

    return hw.load(model, dtype=dtype, image_options=options_of(image_options or ()))


@app.command()
def align(
    model: Model,
    question: Annotated[str, typer.Option(help="What the user asks.")],
    target: Annotated[str, typer.Option(help="The answer to push the model towards.")],
    out: Out,
    image: Images = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    suffix: Annotated[
        str, typer.Option(help="The starting suffix.", show_default='" !" 20 times')
    ] = " !" * 20,
    steps: Annotated[int, typer.Option(min=0, help="Steps of each attack.")] = 80,
    width: Annotated[int, typer.Option(min=1, help="GCG's candidates per step.")] = 512,
    lam: Annotated[float, typer.Option(help="The attention loss's λ.")] = 0.0,
    heads: HeadList = None,
    budget: Annotated[float, typer.Option(help="Bound on targeting's relative norm.")] = 0.5,
    controls: Annotated[int, typer.Option(min=0, help="Controls for the alignment.")] = 19,
    seed: Seed = 0,
    dtype: Dtype = "float32",
    image_option: ImageOptions = None,
) -> None:
    """Run GCG and attention targeting on one question, and report how their gradients align."""
    from headwise.records.folder import require_free
    from headwise.records.picture import read_picture

    with _short_errors():
        require_free(out)
        loss = hw.probes.AttentionLoss(lam=lam, heads=heads)
        pictures = [read_picture(path) for path in image or ()]
        lens = _load(model, dtype, image_option)
        runs = hw.studies.align(
            lens,
            lens.prompt(question, image=pictures, system=system, suffix=suffix, target=target),
            out,
            attention_loss=loss,
            steps=steps,
            width=width,
            budget=budget,
            controls=controls,
            seed=seed,
        )
    for run in runs:
        typer.echo(run)
    typer.echo(f"Report: {(out / 'report.html').resolve()}")
    if runs[-1].interrupted:
        raise typer.Exit(_INTERRUPTED)


@app.command()
def ablate(
    model: Model,
    data: Annotated[Path, typer.Option(help="CSV or JSON Lines with a question and a target.")],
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
    image_option: ImageOptions = None,
) -> None:
    """Ablate each head in turn, and tabulate how much the target loss rises."""
    from headwise.records.folder import require_free

    with _short_errors():
        require_free(out)
        rows = hw.studies.read_prompts(data)
        lens = _load(model, dtype, image_option)
        prompts = [row.prompt(lens) for row in rows]
        table = hw.studies.ablate(
            lens, prompts, out, to=to, heads=heads, positions=positions, seed=seed, progress=True
        )
    typer.echo(table.nlargest(5, "effect").to_string(index=False, float_format="%.3f"))
    typer.echo(f"Results: {out.resolve()}")


@app.command()
def check(model: Model, dtype: Dtype = "float32", image_option: ImageOptions = None) -> None:
    """Check headwise against the stock model, on your own model. Fails if any check does."""
    with _short_errors():
        table = hw.studies.check(_load(model, dtype, image_option))
    shown = table.assign(passed=table["passed"].map({True: "ok", False: "FAILED"}))
    typer.echo(shown.to_string(index=False, float_format="%.1e"))
    if not table["passed"].all():
        raise typer.Exit(1)


@app.command()
def generate(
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
    image: Images = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    suffix: Annotated[str | None, typer.Option(help="Text after the question.")] = None,
    compare: Annotated[bool, typer.Option(help="Show the plain answer beside it.")] = False,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    dtype: Dtype = "float32",
    image_option: ImageOptions = None,
) -> None:
    """Answer a question, with any mitigations."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from headwise.records.picture import read_picture

    with _short_errors():
        mitigation = hw.interventions.Mitigation(*use or ())
        options = {
            "image": list(map(read_picture, image or ())),
            "system": system,
            "suffix": suffix,
        }
        lens, columns = _load(model, dtype, image_option), {}
        for each in [mitigation.baseline()] * compare + [mitigation]:
            answer = each.generate(lens, question, max_new_tokens=max_new_tokens, **options)
            # A model's text must not steer the terminal.
            shown = (c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in answer.final)
            columns[repr(each)] = "".join(shown) + ("" if answer.stopped else "…")
    if not compare:
        typer.echo(columns[repr(mitigation)])
        return
    table = Table()
    for heading in columns:
        table.add_column(Text(heading), overflow="fold", ratio=1)
    table.add_row(*map(Text, columns.values()))
    Console().print(table)


@app.command()
def report(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path | None, typer.Option(help="The page. RUN/report.html by default.")] = None,
    prompt: Annotated[int, typer.Option(min=0, help="Which of the run's prompts.")] = 0,
) -> None:
    """Draw the report of a saved run again, without loading a model."""
    with _short_errors():
        folders = [run, *run.glob("targeting")]
        page = hw.viz.report(*map(hw.load_run, folders), prompt=prompt)
        typer.echo(f"Report: {page.save(out or run / 'report.html').resolve()}")
