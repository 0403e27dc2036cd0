"""The figure for a comparison of samples."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from torchstein.results import plots, verdict
from torchstein.results.pair_scores import scored_pairs, unsigned

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from torchstein.results.types import Result


def plot(result: "Result", figure: "Figure | None", level: float) -> "Figure":
    """The draws, the leading findings, and the differences at sites and pairs."""
    first, second, *more = map(plots.shortened, result.samples)
    unit = f"{'one sample − the others' if more else f'{first} − {second}'}, in standard deviations"
    words: dict[str, Any] = {"names": result.names, "what": "Differences", "unit": unit}
    if unsigned(result.site_scores, result.pair_scores):
        words["unit"] = "size of the difference, in standard deviations"
    below: list[Callable[[Any], None]] = []
    if np.any(result.site_scores):
        below.append(partial(plots.site_errors, scores=result.site_scores, **words))
    if len(scored_pairs(result.pair_scores)[0]):
        pairs = [finding.sites for finding in result.findings if len(finding.sites) == 2]
        below.append(partial(plots.pair_errors, scores=result.pair_scores, marked=pairs, **words))
    figure = plots.prepare(figure, (11, 8.5 if below else 3.5))
    grid = figure.add_gridspec(1 + bool(below), 2, height_ratios=(3.5, 5)[: 1 + bool(below)])
    draws = result.null_distribution
    title = verdict.p_phrase(result.pvalue, len(draws), level) if result.decided else "undecided"
    plots.bootstrap(figure.add_subplot(grid[0, 0]), draws, result.statistic, title)
    labels = [
        f"{one.sample}, " * bool(more) + f"{verdict.place_of(one)}: {one.description}"
        for one in result.findings
    ]
    scores = [finding.score for finding in result.findings]
    plots.findings(figure.add_subplot(grid[0, 1]), labels, scores, unit)
    for column, draw in enumerate(below):
        draw(figure.add_subplot(grid[1, column if len(below) == 2 else slice(None)]))
    return figure
