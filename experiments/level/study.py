"""What the level studies share: their command line, their table and their figure."""

import argparse
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

from torchstein.results.plots import INK, LESS, NEUTRAL
from torchstein.results.types import LEVEL, Result

#: From a seed to the result of one trial.
Trial = Callable[[int], Result]

FIGURES = Path(__file__).parents[2] / "docs" / "figures"
ALLOWED = (2, 7.5)


def options(description: str | None, trials: int) -> argparse.Namespace:
    """The study's command line."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--trials", type=int, default=trials, help="trials of each setting")
    parser.add_argument(
        "--only", default="", help="run the settings whose names match this pattern"
    )
    return parser.parse_args()


def run(name: str, description: str | None, settings: Mapping[str, Trial], trials: int) -> None:
    """Print each setting's rejection rates, and draw them unless only some settings were run."""
    chosen = options(description, trials)
    print("| Setting | Trials | Rejected at 0.05 | At 0.2 | Undecided | Worth | CPU s |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    counts = {}
    for number, (setting, trial) in enumerate(settings.items()):
        if not re.search(chosen.only, setting):
            continue
        start, seeds = time.process_time(), range(number * 10**6, number * 10**6 + chosen.trials)
        outcomes = [(r.pvalue, r.decided, r.effective_rows) for r in map(trial, seeds)]
        pvalues, decided, worth = np.array(outcomes).T
        counts[setting] = int((pvalues <= LEVEL).sum()), chosen.trials
        print(
            f"| {setting} | {chosen.trials} | {np.mean(pvalues <= LEVEL):.1%} "
            f"| {np.mean(pvalues <= 0.2):.1%} | {1 - decided.mean():.0%} "
            f"| {np.median(worth):,.0f} | {time.process_time() - start:.0f} |",
            flush=True,
        )
    if not chosen.only:
        draw(counts, FIGURES / f"level-{name}.png")


def draw(counts: Mapping[str, tuple[int, int]], path: Path) -> None:
    """Each setting's (rejected, trials) as a rate with its 95% interval, over the allowed band."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.24 * len(counts)), layout="constrained")
    axes = figure.subplots()
    axes.axvspan(*ALLOWED, color=NEUTRAL, alpha=0.35, linewidth=0)
    axes.axvline(100 * LEVEL, color=INK, linewidth=0.8)
    for row, (rejected, trials) in enumerate(counts.values()):
        low, high = binomtest(rejected, trials).proportion_ci(method="wilson")
        axes.plot([100 * low, 100 * high], [row, row], color=LESS)
        axes.plot(100 * rejected / trials, row, "o", color=LESS)
    axes.set_yticks(range(len(counts)), list(counts), fontsize=8)
    axes.set(xlim=(0, None), ylim=(len(counts) - 0.5, -0.5))
    axes.set_xlabel("True models rejected at 0.05 (%)")
    figure.savefig(path, dpi=90)
