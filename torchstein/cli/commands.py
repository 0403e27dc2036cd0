"""The commands: their flags and help. ``work`` does what they ask."""

import secrets
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

import torchstein as ts
from torchstein._support.wording import count
from torchstein.cli import work
from torchstein.cli.messages import plain_errors, show, tell, with_flags
from torchstein.cli.options import (
    FAMILY_HELP,
    DataFile,
    Device,
    Fitting,
    Json,
    Output,
    Reading,
    Report,
    Seed,
    with_groups,
)
from torchstein.cli.paths import check_files
from torchstein.cli.samples import read_samples

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Independent = Annotated[
    bool, typer.Option("--independent", help="Declare the rows independent, whatever their order.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"torchstein {ts.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Does this discrete model fit my data, where does it fail, and by how much?"""


@app.command()
def demo(seed: Annotated[int, typer.Option(metavar="N", help="Another seed.")] = 0) -> None:
    """See two short examples. No files are needed."""
    from torchstein.cli.demo import paragraphs

    for paragraph in paragraphs(seed):
        typer.echo(paragraph + "\n")


@app.command("test")
@plain_errors()
@with_groups
def goodness(
    data: DataFile,
    *,
    family: Annotated[str | None, typer.Option("--fit", metavar="FAMILY", help=FAMILY_HELP)] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A saved model.")] = None,
    holdout: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="Test on this share, and fit on the rest."),
    ] = None,
    refit: Annotated[
        bool | None,
        typer.Option(help="Test the family, or this very model. By default its recipe decides."),
    ] = None,
    own_graph: Annotated[
        bool,
        typer.Option("--own-graph", help="Test the family on only the edges that the fit kept."),
    ] = False,
    tolerance: Annotated[
        float | None,
        typer.Option(metavar="SD", help="Also say whether every error lies within this."),
    ] = None,
    n_resamples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Bootstrap draws.")
    ] = None,
    independent: Independent = False,
    statistic: Annotated[
        str | None, typer.Option(metavar="NAME", help="kdsd, for the published baseline.")
    ] = None,
    seed: Seed = None,
    as_json: Json = False,
    report: Report = None,
    device: Device = "cpu",
    reading: Reading,
    fitting: Fitting,
) -> None:
    """Test whether a model fits the data, and say where it fails."""
    if (family is None) == (model is None):
        raise ValueError("give either --fit FAMILY or --model FILE")
    if model and (holdout is not None or fitting.keywords()):
        flag = next(iter(fitting.keywords()), "holdout").replace("_", "-")
        raise ValueError(f"--{flag} needs --fit; --model is tested as it was saved")
    if holdout is not None and not 0 < holdout < 1:
        raise ValueError(f"--holdout must lie between 0 and 1, not {holdout:g}")
    if holdout is not None and refit:
        raise ValueError("--holdout tests one fit, and --refit the family; give one of them")
    if own_graph and (refit is False or holdout is not None):
        raise ValueError("--own-graph tests a family, so it cannot go with --no-refit or --holdout")
    work.check_families([family] if family is not None else [])
    check_files([data, model, fitting.graph, fitting.attributes], report)
    seed, command = _repeatable(seed)
    rows = work.read(data, reading, device, independent)
    options: dict[str, Any] = {"n_resamples": n_resamples, "statistic": statistic}
    options["refit"] = "graph" if own_graph else refit
    options["tolerance"] = tolerance
    with work.offering_holdout():
        if model:
            result = ts.gof_test(ts.load(model).to(device), rows, rng=seed, **options)
        else:
            result = work.fit_and_test(str(family), rows, fitting, holdout, seed, **options)
    show(result, as_json)
    subject = model.name if model else f"the {family} {result.question}"
    _write_report(result, rows, report, f"Does {subject} fit {data.name}?", command)


@app.command()
@plain_errors()
@with_groups
def fit(
    data: DataFile,
    *,
    family: Annotated[str, typer.Option("--family", "--fit", metavar="FAMILY", help=FAMILY_HELP)],
    output: Output,
    seed: Seed = None,
    as_json: Json = False,
    device: Device = "cpu",
    reading: Reading,
    fitting: Fitting,
) -> None:
    """Fit a family to the data, and save the model."""
    work.check_families([family])
    check_files([data, fitting.graph, fitting.attributes], output)
    model = ts.fit(family, work.read(data, reading, device), rng=seed, **work.fit_options(fitting))
    ts.save(model, output)
    show(work.FitSummary.of(model, output), as_json)


@app.command()
@plain_errors()
@with_groups
def refine(
    data: DataFile,
    *,
    family: Annotated[str | None, typer.Option("--fit", metavar="FAMILY", help=FAMILY_HELP)] = None,
    model: Annotated[Path | None, typer.Option(metavar="FILE", help="A saved model.")] = None,
    output: Output,
    holdout: Annotated[
        float, typer.Option(metavar="FRACTION", help="The share that chooses no terms.")
    ] = 0.2,
    max_terms: Annotated[int, typer.Option(metavar="N", min=1, help="The most to add.")] = 500,
    independent: Independent = False,
    seed: Seed = None,
    as_json: Json = False,
    device: Device = "cpu",
    reading: Reading,
    fitting: Fitting,
) -> None:
    """Add the terms that a model lacks, and save the refined model."""
    if (family is None) == (model is None) or (model and fitting.keywords()):
        raise ValueError("give either --fit FAMILY with its flags, or --model FILE")
    work.check_families([family] if family is not None else [])
    check_files([data, model, fitting.graph, fitting.attributes], output)
    rows, options = work.read(data, reading, device, independent), work.fit_options(fitting)
    base = ts.load(model).to(device) if model else ts.fit(str(family), rows, rng=seed, **options)
    refined = ts.refine(base, rows, holdout=holdout, max_terms=max_terms, rng=seed)
    ts.save(refined, output)
    show(work.Refinement.of(refined, output), as_json)


@app.command()
@plain_errors()
@with_groups
def compare(
    data: DataFile,
    *,
    families: Annotated[
        list[str] | None, typer.Option("--fit", metavar="FAMILY", help=f"{FAMILY_HELP} Repeat.")
    ] = None,
    models: Annotated[
        list[Path] | None, typer.Option("--model", metavar="FILE", help="A saved model. Repeat.")
    ] = None,
    loss: Annotated[
        str, typer.Option(metavar="NAME", help="pseudolikelihood or likelihood.")
    ] = "pseudolikelihood",
    n_folds: Annotated[int, typer.Option(metavar="N", min=2, help="Cross-validation folds.")] = 5,
    refit: Annotated[
        bool | None,
        typer.Option(help="Whether saved models are refitted in each fold."),
    ] = None,
    independent: Independent = False,
    seed: Seed = None,
    as_json: Json = False,
    report: Report = None,
    device: Device = "cpu",
    reading: Reading,
    fitting: Fitting,
) -> None:
    """Rank models on rows that they were not fitted to."""
    from torchstein.likelihood.scores import checked_loss

    families, models = families or [], models or []
    names = [*families, *map(str, models)]
    if len(set(names)) < max(2, len(names)):
        raise ValueError("give two or more different candidates, each by --fit or --model")
    work.check_families(families)
    check_files([data, *models, fitting.graph, fitting.attributes], report)
    seed, command = _repeatable(seed)
    rows = work.read(data, reading, device, independent)
    saved = {str(path): ts.load(path).to(device) for path in models}
    candidates = work.fit_each(families, rows, fitting, seed) | saved
    comparison = ts.compare(
        candidates, rows, loss=checked_loss(loss), n_folds=n_folds, refit=refit, rng=seed
    )
    show(comparison, as_json)
    _write_report(comparison, rows, report, f"Which model fits {data.name} best?", command)


@app.command()
@plain_errors()
@with_groups
def difference(
    data: Annotated[
        list[Path],
        typer.Argument(metavar="DATA...", help="A file for each sample, or one for all."),
    ],
    *,
    by: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="In one file, each row's sample.")
    ] = None,
    family: Annotated[
        str | None,
        typer.Option(
            "--fit", metavar="FAMILY", help=f"Compare only its interactions. {FAMILY_HELP}"
        ),
    ] = None,
    model: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The same, for a saved model's family.")
    ] = None,
    paired: Annotated[
        bool, typer.Option("--paired", help="The same subjects are in every sample.")
    ] = False,
    n_resamples: Annotated[int | None, typer.Option(metavar="N", min=1, help="Draws.")] = None,
    independent: Independent = False,
    seed: Seed = None,
    as_json: Json = False,
    report: Report = None,
    device: Device = "cpu",
    reading: Reading,
) -> None:
    """Test whether samples differ, and say which has more of what."""
    if paired and reading.groups is not None and by is None:
        raise ValueError("to pair rows by --groups, put the samples in one file and give --by")
    if family is not None and model:
        raise ValueError("give either --fit FAMILY or --model FILE")
    work.check_families([family] if family is not None else [])
    check_files([*data, model], report)
    seed, command = _repeatable(seed)
    samples, rows = read_samples(data, by, reading, device, independent)
    samples["family"] = ts.load(model).to(device) if model else family
    result = ts.difference_test(**samples, paired=paired, n_resamples=n_resamples, rng=seed)
    show(result, as_json)
    _write_report(result, rows, report, f"Do {' and '.join(result.samples)} differ?", command)


@app.command()
@plain_errors()
@with_groups
def likelihood(
    data: DataFile,
    *,
    model: Annotated[Path, typer.Option(metavar="FILE", help="A saved model.")],
    tolerance: Annotated[
        float, typer.Option(metavar="NATS", help="How narrow annealing must make its bracket.")
    ] = 0.1,
    max_sweeps: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="The longest run of annealing.")
    ] = None,
    seed: Seed = None,
    as_json: Json = False,
    device: Device = "cpu",
    reading: Reading,
) -> None:
    """Find the log-likelihood of a model, in nats a row."""
    check_files([data, model])
    rows = work.read(data, reading, device)
    options: dict[str, Any] = {"tolerance": tolerance, "max_sweeps": max_sweeps, "rng": seed}
    show(ts.log_likelihood(ts.load(model).to(device), rows, **options), as_json)


@app.command()
@plain_errors()
def sample(
    model: Annotated[Path, typer.Argument(metavar="FILE", help="A saved model.")],
    *,
    rows: Annotated[
        int | None, typer.Option("--rows", "-n", metavar="ROWS", min=1, help="How many.")
    ] = None,
    output: Output,
    covariates: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A CSV file with a line for each row.")
    ] = None,
    sweeps: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Run exactly so long, with no check on mixing."),
    ] = None,
    tempering: Annotated[
        bool | None, typer.Option(help="Parallel tempering. By default, only where chains stick.")
    ] = None,
    max_sweeps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="How long the chains may take to mix.")
    ] = None,
    seed: Seed = None,
    device: Device = "cpu",
) -> None:
    """Draw independent rows from a model.

    The output's suffix chooses csv, tsv, npy, parquet, xlsx or fasta.
    """
    if rows is None and covariates is None:
        raise ValueError("give --rows, or --covariates with a line for each row")
    check_files([model, covariates], output)
    from torchstein.files.writing import write_rows, writer_for

    writer_for(output)
    source = ts.load(model).to(work.checked_device(device))
    limit = {} if max_sweeps is None else {"max_sweeps": max_sweeps}
    z = work.covariates_in(covariates, source)
    drawn = ts.sample(
        source, rows, covariates=z, rng=seed, sweeps=sweeps, tempering=tempering, **limit
    )
    write_rows(output, source.encode(drawn))
    typer.echo(f"Wrote {count(len(drawn), 'row')} to {output}.")


@app.command()
@plain_errors()
def bound(
    reference: Annotated[
        Path, typer.Argument(metavar="FILE", help="The reference, whose couplings must be weak.")
    ],
    candidate: Annotated[Path, typer.Argument(metavar="FILE", help="The other model.")],
    *,
    lipschitz: Annotated[
        str | None,
        typer.Option(
            metavar="A",
            help="How far one site can move the statistic: a number, one for each site, "
            "magnetisation or energy. By default 1 / sites.",
        ),
    ] = None,
    n_samples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Tighten the bound with samples.")
    ] = None,
    confidence: Annotated[float, typer.Option(metavar="X", help="With --n-samples.")] = 0.95,
    seed: Seed = None,
    as_json: Json = False,
    device: Device = "cpu",
) -> None:
    """Prove how far a statistic's mean can differ between two models."""
    check_files([reference, candidate])
    result = ts.bound(
        *(ts.load(path).to(work.checked_device(device)) for path in (reference, candidate)),
        lipschitz=work.lipschitz_constants(lipschitz),
        n_samples=n_samples,
        confidence=confidence,
        rng=seed,
    )
    show(result, as_json)


def _repeatable(seed: int | None) -> tuple[int, str]:
    """A seed, and the command that gives the same result again."""
    words = ["torchstein", *sys.argv[1:]]
    if seed is None:
        seed = secrets.randbelow(10**9)
        words += ["--seed", str(seed)]
    return seed, shlex.join(words)


def _write_report(
    result: Any, rows: "ts.Data", path: Path | None, title: str, command: str
) -> None:
    if path is not None:
        from torchstein.report import write_report

        # The page travels alone, so it also says how the file was read.
        reading = [f"In reading the file: {with_flags(note)}." for note in rows.notes]
        write_report(
            replace(result, notes=(*result.notes, *reading)), path, title=title, command=command
        )
        tell(f"Wrote {path}.")
