"""What the experiments on bounds share: their canvas and colours."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from torchstein.results.plots import INK, LESS, MORE

FIGURES = Path(__file__).parents[2] / "docs" / "figures"
TRUTH, CERTIFICATE, ESTIMATE = INK, MORE, LESS


@contextmanager
def panels(name: str, count: int = 1) -> Iterator[Any]:
    """Axes side by side, which get legends and are saved as ``bounds_NAME.png``."""
    figure = Figure((7 if count == 1 else 4.6 * count, 4), layout="constrained")
    yield figure.subplots(1, count)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    FIGURES.mkdir(parents=True, exist_ok=True)
    figure.savefig(FIGURES / f"bounds_{name}.png", dpi=100)
