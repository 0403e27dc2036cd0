"""From flags to calls of the library, which each function imports only when it runs."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torchstein as ts
from torchstein._support.jsonable import jsonable
from torchstein._support.wording import count, duration, printable
from torchstein.cli.messages import tell, with_flags
from torchstein.cli.options import FITTED_FAMILIES, Fitting, Reading, listed, number_or_text
from torchstein.models import family_named

if TYPE_CHECKING:
    import torch

    from torchstein import Data, Model, Result

_FAMILY_OPTIONS = {"n_hidden", "n_classes", "equal_slopes", "scopes", "terms", "attributes"}


def check_families(names: list[str]) -> None:
    """Refuse a name that is no family's, or whose family cannot be built from data."""
    for name in names:
        if name not in FITTED_FAMILIES and _family_key(name) not in FITTED_FAMILIES:
            raise ValueError(f"{name} is fitted in Python; here use {', '.join(FITTED_FAMILIES)}")


def checked_device(name: str) -> "torch.device":
    """The device of this name, if this machine has it."""
    import torch

    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise ValueError(f"--device {name} is not available here") from None
    return torch.device(name)


def read(path: Path, reading: Reading, device: str, independent: bool = False) -> "Data":
    """The rows in a file. What was decided about it goes to standard error."""
    target = checked_device(device)
    if independent and reading.groups is not None:
        raise ValueError("--independent and --groups contradict each other")
    data = ts.read(path, **reading.keywords()).to(target)
    for note in data.notes:
        tell(f"Note: {with_flags(note)}")
    return replace(data, independent=True, groups=None) if independent else data


def fit_options(fitting: Fitting) -> dict[str, Any]:
    """The options of ``fit``, with the contents of the files that flags name."""
    options = fitting.keywords()
    if fitting.graph or fitting.attributes:
        import pandas as pd
    if fitting.graph:
        matrix = ts.read(fitting.graph, format="adjacency")
        options["graph"] = pd.DataFrame(matrix.codes.numpy() > 0, columns=list(matrix.names))
    if fitting.attributes:
        options["attributes"] = pd.read_csv(fitting.attributes, index_col=0)
    return options


def fit_and_test(
    family: str, data: "Data", fitting: Fitting, holdout: float | None, seed: int, **options: Any
) -> "Result":
    """The family's test on all rows, or the test of its fit on rows that were held out."""
    from torchstein._support.randomness import make_generator
    from torchstein.data.lags import FURTHER_LAGS, with_history
    from torchstein.fitting.entry import starting_model
    from torchstein.fitting.scoring import hold_out
    from torchstein.goodness.plan import check_family_cost
    from torchstein.results.types import renumbered

    settings = fit_options(fitting)
    if holdout is None:
        if options["refit"] is not False and not fitting.tied:
            start, rows = starting_model(family, data, rng=seed, **settings)
            check_family_cost(start, rows, options["n_resamples"])
        return ts.gof_test(ts.fit(family, data, rng=seed, **settings), data, rng=seed, **options)
    if fitting.tied:
        raise ValueError("--tied tests the family on all rows, so it takes no --holdout")
    start, rows = starting_model(family, data, rng=seed, **settings)
    held = hold_out(rows, holdout, make_generator(seed, "holdout", start.device))
    rows = with_history(rows, fitting.lags + FURTHER_LAGS) if fitting.lags else rows
    model = ts.fit(family, rows.take(~held), rng=seed, **settings)
    # Left alone, a rejection would start the family test that the flag is there to avoid.
    result = ts.gof_test(model, rows.take(held), rng=seed, **options | {"refit": False})
    note = (
        "These rows were held out, and the model was fitted to "
        f"{count(int((~held).sum()), 'other row')}. Estimation error alone can get such a fit "
        "rejected, so weigh the errors as well as p."
    )
    return replace(renumbered(result, held.nonzero()[:, 0]), notes=(note, *result.notes))


@contextmanager
def offering_holdout() -> Iterator[None]:
    """Say which flag to use where a family test is out of reach."""
    offer = "--fit with --holdout 0.2 fits to most of the rows, and tests that model on the rest"
    try:
        yield
    except ts.TooSlowError as error:
        raise ValueError(
            f"the family test would take about {duration(error.seconds)}. Instead, {offer}; "
            "or ask for fewer --columns or --n-resamples"
        ) from None
    except ts.MixingError:
        raise ValueError(
            "the family test needs samples from the fitted model, whose chains do not mix. "
            f"Instead, {offer}"
        ) from None


def fit_each(families: list[str], data: "Data", fitting: Fitting, seed: int) -> dict[str, Any]:
    """Candidates for ``compare``. A family's own flags go to that family alone."""
    options = fit_options(fitting)
    if not options:
        return {family: family for family in families}
    foreign = {
        family: _FAMILY_OPTIONS - inspect.signature(family_named(family).blank).parameters.keys()
        for family in families
    }
    if unused := [name for name in options if all(name in names for names in foreign.values())]:
        raise ValueError(f"{unused[0]}= applies to none of the families given by --fit")
    return {
        family: ts.fit(family, data, rng=seed, **{k: options[k] for k in options.keys() - names})
        for family, names in foreign.items()
    }


def covariates_in(path: Path | None, model: "Model") -> Any:
    """The columns of a CSV file that the model depends on."""
    import pandas as pd

    if path is None:
        return None
    table = pd.read_csv(path)
    names = [column.name for column in getattr(model, "columns", None) or ()]
    return table[names] if names and set(names) <= set(table) else table


def lipschitz_constants(flag: str | None) -> Any:
    """A statistic's name, one number, or a number for each site."""
    if flag is None:
        return None
    values = [number_or_text(item) for item in listed([flag])]
    return values[0] if len(values) == 1 else values


class FitSummary(NamedTuple):
    """What ``torchstein fit`` prints."""

    family: str
    n_rows: int
    n_sites: int
    path: str
    report: dict[str, Any]

    @classmethod
    def of(cls, model: "Model", path: Path) -> "FitSummary":
        """The summary of a model that has just been fitted and saved."""
        assert model.recipe is not None
        name, recipe = type(model).__name__, model.recipe
        return cls(name, recipe.n_rows, model.n_sites, str(path), recipe.report)

    def to_dict(self) -> dict[str, Any]:
        """The fields, for JSON."""
        return jsonable(self._asdict())

    def __str__(self) -> str:
        size = f"{count(self.n_rows, 'row')} of {count(self.n_sites, 'site')}"
        details = [
            f"  {name}: {value:.7g}" if isinstance(value, float) else f"  {name}: {value}"
            for name, value in self.report.items()
            if isinstance(value, int | float | str)
        ]
        return "\n".join([f"Fitted {self.family} to {size}, and wrote {self.path}.", *details])


class Refinement(NamedTuple):
    """What ``torchstein refine`` prints."""

    path: str
    terms: list[dict[str, Any]]
    report: dict[str, Any]

    @classmethod
    def of(cls, model: Any, path: Path) -> "Refinement":
        """The summary of a model that has just been refined and saved."""
        return cls(str(path), model.terms.to_dict("records"), model.recipe.report)

    def to_dict(self) -> dict[str, Any]:
        """The fields, for JSON."""
        return jsonable(self._asdict())

    def __str__(self) -> str:
        lines = [f"Added {count(len(self.terms), 'term')}, and wrote {self.path}."]
        if self.terms:
            lines.append(
                "On {held_out_rows:,} rows that chose none of them, the pseudolikelihood gains "
                "{held_out_gain:.3f} ± {held_out_error:.3f} nats a row.".format(**self.report)
            )
        for term in self.terms:
            cells = (f"{a}={b}" for a, b in zip(term["names"], term["states"], strict=True))
            lines.append(f"{term['size']:8.2f}  {printable(', '.join(cells))}")
        return "\n".join(lines)


def _family_key(name: str) -> str:
    return family_named(name).__name__.lower()
