"""Flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from torchstein.models import DEFINED_BY_CODE, FAMILIES

FITTED_FAMILIES = [name for name in FAMILIES if name not in DEFINED_BY_CODE]
FAMILY_HELP = f"One of {', '.join(FITTED_FAMILIES)}."
_LISTS = {
    "columns",
    "exclude",
    "states",
    "missing",
    "keep",
    "labels",
    "long",
    "covariates",
    "factors",
}

DataFile = Annotated[
    Path, typer.Argument(metavar="DATA", help="A table, array, alignment or network.")
]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="Where to write.")]
Seed = Annotated[int | None, typer.Option(metavar="N", help="The same seed gives the same result.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
Report = Annotated[
    Path | None, typer.Option(metavar="FILE.html", help="Also write one self-contained page.")
]
Device = Annotated[str, typer.Option(metavar="NAME", help="Where the work runs, such as cuda.")]


def _reading(text: str, metavar: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Reading the data")


def _fitting(text: str, metavar: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel="Fitting", **limits)


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The options of ``read``."""

    columns: Annotated[
        list[str] | None, _reading("Use these: names, A1..A5, positions from 0, or 3:10.", "A,B")
    ] = None
    exclude: Annotated[list[str] | None, _reading("Leave out these columns.", "A,B")] = None
    groups: Annotated[str | None, _reading("Labels independent units.", "COLUMN")] = None
    counts: Annotated[str | None, _reading("How often each row was seen.", "COLUMN")] = None
    weights: Annotated[str | None, _reading("Each row's share.", "COLUMN")] = None
    covariates: Annotated[list[str] | None, _reading("Numbers or labels to hold fixed.", "A,B")] = (
        None
    )
    factors: Annotated[
        list[str] | None, _reading("Covariates whose numbers are labels.", "A,B")
    ] = None
    states: Annotated[list[str] | None, _reading("The values, lowest first.", "A,B")] = None
    missing: Annotated[
        list[str] | None, _reading("More marks for missing, or COLUMN=MARK.", "A,B")
    ] = None
    keep: Annotated[list[str] | None, _reading("Answers that look like marks.", "A,B")] = None
    ticks: Annotated[bool | None, _reading("Whether a blank among ticks means 0.")] = None
    labels: Annotated[list[str] | None, _reading("What 0, 1, … stand for.", "A,B")] = None
    long: Annotated[
        list[str] | None, _reading("The columns of a table of answers.", "ROW,SITE,ANSWER")
    ] = None
    header: Annotated[bool | None, _reading("Whether the first row holds names.")] = None
    separator: Annotated[str | None, _reading("What lies between values.", "TEXT")] = None
    encoding: Annotated[str | None, _reading("Such as cp1252.", "NAME")] = None
    variable: Annotated[str | None, _reading("The array, sheet or data frame.", "NAME")] = None
    site_axis: Annotated[int | None, _reading("The array's axis of sites.", "N")] = None
    reweight: Annotated[
        float | None, _reading("Sequences this alike share their weight; 0 is off.", "SHARE")
    ] = None
    gap: Annotated[bool | None, _reading("Whether a gap is a state, or missing.")] = None
    focus: Annotated[str | None, _reading("The sequence that numbers the sites.", "NAME")] = None
    symmetrise: Annotated[str | None, _reading("Ties from arcs: either or both.", "RULE")] = None
    format: Annotated[str | None, _reading("In place of the file's suffix.", "NAME")] = None

    def keywords(self) -> dict[str, Any]:
        """The flags that were given, as ``read`` takes them."""
        options = _given(self)
        for name in options.keys() & _LISTS:
            options[name] = listed(options[name])
        pairs = [mark.partition("=") for mark in options.get("missing", ())]
        if any(name and mark for name, _, mark in pairs):
            if not all(name and mark for name, _, mark in pairs):
                raise ValueError("give --missing as marks or as COLUMN=MARK, but not both")
            options["missing"] = {name: [m for n, _, m in pairs if n == name] for name, *_ in pairs}
        if "states" in options:
            options["states"] = [number_or_text(state) for state in options["states"]]
        if options.get("separator") == r"\t":
            options["separator"] = "\t"
        return options


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """The options of ``fit``, and of the families."""

    method: Annotated[
        str | None,
        _fitting("pseudolikelihood, exact, likelihood, discrepancy, or a family's own.", "NAME"),
    ] = None
    l1: Annotated[str | None, _fitting("The lasso, or ebic to choose it.", "X", "--l1")] = None
    l2: Annotated[float | None, _fitting("The ridge.", "X", "--l2")] = None
    gamma: Annotated[float | None, _fitting("How sparse ebic should be.", "X")] = None
    graph: Annotated[Path | None, _fitting("A 0/1 matrix of the pairs allowed.", "FILE")] = None
    lags: Annotated[int | None, _fitting("Fields depend on earlier rows.", "N", min=1)] = None
    tied: Annotated[bool | None, _fitting("One coupling and one field.", "", "--tied")] = None
    max_iter: Annotated[int | None, _fitting("The most steps of the search.", "N", min=1)] = None
    epochs: Annotated[int | None, _fitting("Passes of minibatches.", "N", min=1)] = None
    batch_size: Annotated[int | None, _fitting("Rows in a minibatch.", "N", min=1)] = None
    lr: Annotated[float | None, _fitting("The minibatches' learning rate.", "X")] = None
    n_hidden: Annotated[int | None, _fitting("rbm: hidden units.", "N", min=1)] = None
    n_classes: Annotated[int | None, _fitting("latentclass: classes.", "N", min=1)] = None
    equal_slopes: Annotated[
        bool | None, _fitting("latenttrait: the Rasch model.", "", "--equal-slopes")
    ] = None
    scopes: Annotated[
        list[str] | None,
        _fitting("One factor's columns, a child last; repeat.", "A,B,C", "--scope"),
    ] = None
    terms: Annotated[list[str] | None, _fitting("ergm: such as edges,triangles.", "A,B")] = None
    attributes: Annotated[
        Path | None, _fitting("ergm: a CSV file with a row for each node.", "FILE")
    ] = None

    def keywords(self) -> dict[str, Any]:
        """The flags that were given, as ``fit`` takes them, but for those that name files."""
        options = _given(self)
        if self.l1 is not None:
            options["l1"] = number_or_text(self.l1)
        if self.scopes:
            options["scopes"] = [listed([scope]) for scope in self.scopes]
        if self.terms:
            options["terms"] = listed(self.terms)
        return options


def listed(flags: list[str]) -> list[str]:
    """The items of a flag that may be repeated. As in CSV, quotes protect a comma.

    >>> listed(['a, b', '"c, d"'])
    ['a', 'b', 'c, d']
    """
    import csv

    return [item for flag in flags for item in next(csv.reader([flag], skipinitialspace=True))]


def number_or_text(text: str) -> float | str:
    """The number that ``text`` spells, if it spells one."""
    try:
        return float(text)
    except ValueError:
        return text


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of the command's dataclass arguments as a flag of its own."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: entry.annotation for name, entry in own.items() if is_dataclass(entry.annotation)
    }
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flags = [entry for name, entry in own.items() if name not in groups]
    flags += [entry for group in members.values() for entry in group.values()]

    @wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{member: values.pop(member) for member in members[name]})
        command(**values)

    flat.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    flat.__annotations__ = {entry.name: entry.annotation for entry in flags}
    return flat


def _given(group: Reading | Fitting) -> dict[str, Any]:
    return {name: value for name, value in asdict(group).items() if value is not None}
