"""What the gallery's scripts share: their command line, tables and figures."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

import torchstein as ts
from torchstein._support.wording import rounded
from torchstein.results.sizes import span

ROOT = Path(__file__).parents[2]
FIGURES = ROOT / "docs" / "figures"
#: For the candidates, in order. They stay apart for colour-blind readers.
COLOURS = ("#777777", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def options(description: str | None, *, full: str | None = None) -> argparse.Namespace:
    """The script's command line. It has ``--full`` if ``full`` says what that does."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--data",
        type=Path,
        default=ROOT.parent / "shared" / "data",
        help="a folder of data sets, which are otherwise downloaded (default: ../shared/data)",
    )
    if full:
        parser.add_argument("--full", action="store_true", help=full)
    return parser.parse_args()


def p_text(result: ts.Result) -> str:
    """The p-value for a table, with "≤" where no bootstrap draw was as extreme as the data."""
    if not result.decided:
        return "undecided"
    at_floor = result.pvalue * (1 + len(result.null_distribution)) < 1.5
    return f"{'≤ ' if at_floor else ''}{result.pvalue:.2g}"


def ranking(comparison: ts.Comparison, name: str) -> dict[str, str]:
    """A candidate's loss, and its excess over the best with a standard error, for a table."""
    loss, behind, error = comparison.table.loc[name, ["loss", "behind", "error"]]
    excess = "best" if name == comparison.best else f"{behind:.3f} ± {error:.3f}"
    return {"loss": f"{loss:.3f}", "behind": excess}


def standing(comparison: ts.Comparison, name: str) -> str:
    """The same in one cell: the best loss in bold, or else the excess over it."""
    cells = ranking(comparison, name)
    return f"**{cells['loss']}**" if name == comparison.best else f"+{cells['behind']}"


def sizes(result: ts.Result) -> dict[str, str]:
    """The largest errors of three kinds, and what a correction gains, for a table."""
    bounds, kinds = result.error_bounds or {}, {"site": "sites", "pair": "pairs"}
    kinds["population"] = "totals"
    cells = {name: span(*bounds[kind]) for kind, name in kinds.items() if kind in bounds}
    if result.excess_loss:
        gain, low = result.excess_loss
        cells["cost"] = f"{gain:.2g} ({rounded(low, up=False)})" if gain >= 1e-4 else "0"
    return cells


def print_table(rows: pd.DataFrame | list[dict[str, object]]) -> None:
    """Print the columns as a Markdown table, with floats to three digits and no index."""
    table = pd.DataFrame(rows)
    rule = ["--:" if pd.api.types.is_numeric_dtype(kind) else "---" for kind in table.dtypes]
    print()
    for cells in (table.columns, rule, *table.itertuples(index=False)):
        print("|", " | ".join(map(_cell, cells)), "|")
    print(flush=True)


def _cell(value: object) -> str:
    if pd.isna(value):
        return ""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value).replace("|", r"\|")


@contextmanager
def figure(name: str, size: tuple[float, float] = (11, 3.8)) -> Iterator[Figure]:
    """An empty figure, which is saved as ``docs/figures/gallery-NAME.png``."""
    canvas = Figure(size, layout="constrained")
    yield canvas
    for axes in canvas.axes:
        if not axes.images:
            axes.spines[["top", "right"]].set_visible(False)
    path = FIGURES / f"gallery-{name}.png"
    FIGURES.mkdir(parents=True, exist_ok=True)
    canvas.savefig(path, dpi=90)
    print(f"The figure is {path.relative_to(ROOT)}.")
