"""A result as one HTML page that needs no other file, no script and no network."""

import base64
import io
import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torchstein
from torchstein._support.wording import printable
from torchstein.comparison import Comparison
from torchstein.files.atomic import atomic_write
from torchstein.results import methods, pages, plots, sizes, verdict
from torchstein.results.types import LEVEL, Result

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_FINDINGS = 50


def write_report(
    result: Result | Comparison,
    path: str | os.PathLike[str],
    *,
    title: str | None = None,
    command: str | None = None,
) -> None:
    """Write the verdict, its tables, its figures and its methods as one self-contained page.

    Args:
        result: What ``gof_test``, ``difference_test`` or ``compare`` returned.
        path: The page. A file that is there is replaced only once the new one is whole.
        title: The page's heading.
        command: What the reader can run to get the result again.

    >>> import pathlib, tempfile, torchstein as ts
    >>> model = ts.Ising.lattice((3, 3), coupling=0.2)
    >>> result = ts.gof_test(model, ts.sample(model, 100, rng=0), rng=0)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_report(result, path := pathlib.Path(folder, "report.html"))
    ...     path.read_bytes()[:15]
    b'<!doctype html>'
    """
    values: dict[str, Any]
    if isinstance(result, Result):
        template, heading = "goodness.html", "Goodness of fit"
        if result.samples:
            template, heading = "difference.html", "Differences between samples"
        values = {"verdict": verdict.describe(result, LEVEL, _MOST_FINDINGS)}
        values["methods"], values["references"] = methods.paragraph(result)
        values["bounds"] = sizes.table(result)
        values["network"] = result._sizes.network.get() and _inline(result.plot_network)
        figure = _inline(result.plot)
    elif isinstance(result, Comparison):
        template, heading = "comparison.html", "Comparison of models"
        values = {"comparison": result}
        figure = _inline(lambda figure: _draw_ranking(result, figure))
    else:
        raise ValueError(f"result must come from gof_test or compare, not {type(result).__name__}")
    page = pages.render(
        template,
        title=printable(title or heading),
        command=printable(command or ""),
        version=torchstein.__version__,
        figure=figure,
        **values,
    )
    with atomic_write(path) as file:
        file.write(page.encode())


def _draw_ranking(comparison: Comparison, figure: "Figure") -> None:
    table = comparison.table
    axes = plots.prepare(figure, (9, 1.4 + 0.35 * len(table))).subplots()
    behind, errors = table["behind"].to_numpy(), table["error"].to_numpy()
    plots.ranking(axes, list(table.index), behind, errors, "extra loss per row, in nats")


def _inline(draw: Callable[["Figure"], Any]) -> str:
    """A figure as a data URL. It is SVG, so that the browser's fonts draw names in any script."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    settings: Any = {"svg.fonttype": "none", "svg.hashsalt": "torchstein", "text.usetex": False}
    with rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        draw(figure := Figure())
        figure.savefig(svg := io.BytesIO(), format="svg", dpi=150, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
