"""Panels drawn from bare arrays. matplotlib is loaded only when one is drawn."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchstein._support.wording import printable
from torchstein.results.pair_scores import pooled

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure

# The data is red where it has more than the model expects, and blue where it has less.
MORE, LESS, NEUTRAL, INK = "#b2182b", "#2166ac", "#b8c0c8", "#222222"

_MOST_TICKS = 32
_MOST_CELLS = 160
_MOST_MARKS = 5
_MOST_BARS = 8
_LONGEST_NAME = 18
_LARGEST_SCORE = 1e4
_SCORE_UNIT = "data − model, in standard deviations"


def prepare(figure: "Figure | None", size: tuple[float, float]) -> "Figure":
    """``figure``, or a new one from pyplot, with this size in inches."""
    if figure is None:
        from matplotlib import pyplot

        figure = pyplot.figure()
    figure.set_size_inches(size)
    figure.set_layout_engine("constrained")
    return figure


def bootstrap(axes: "Axes", draws: np.ndarray, statistic: float, outcome: str) -> None:
    """A histogram of the draws, with the data's statistic marked."""
    _title(axes, f"Bootstrap distribution: {outcome}")
    draws = np.asarray(draws, dtype=float)
    draws = draws[np.isfinite(draws)]
    if not len(draws):
        return _nothing(axes, "No bootstrap draws")
    logarithmic = draws.min() > 0 and statistic > 0
    logarithmic = logarithmic and max(draws.max(), statistic) > 10 * np.median(draws)
    forward, back = (np.log, np.exp) if logarithmic else (np.asarray, np.asarray)
    low, high = forward(draws.min()), forward(draws.max())
    span = high - low or max(abs(high), 1.0)
    # A statistic far beyond the draws would squeeze them into one bar.
    mark = np.clip(forward(statistic), low - span / 2, high + span / 2)
    edges = np.linspace(low - span / 100, high + span / 100, min(41, 6 + len(draws) // 8))
    axes.hist(draws, list(back(edges)), color=NEUTRAL, label="if the hypothesis holds")
    beyond = ", off the scale" if mark != forward(statistic) else ""
    label = f"the data: {statistic:,.4g}{beyond}"
    style = "--" if beyond else "-"
    axes.axvline(float(back(mark)), 0, 0.85, color=MORE, linestyle=style, label=label)
    axes.set(xscale="log" if logarithmic else "linear", xlabel="statistic", ylabel="draws")
    axes.margins(y=0.25)
    axes.legend(loc="upper center", ncols=2, frameon=False, fontsize=8, columnspacing=1)


def winnings(axes: "Axes", log_evidence: float, level: float, outcome: str) -> None:
    """The most that the anytime test's bets have won, beside what it takes to reject."""
    _title(axes, f"Evidence so far: {outcome}")
    needed, won = -np.log10(level), log_evidence / np.log(10)
    axes.barh(0, won, 0.3, color=MORE if won >= needed else NEUTRAL, label="the data")
    axes.axvline(needed, 0, 0.8, color=INK, linestyle="--", label=f"rejects at {level:g}")
    axes.set(xlim=(0, 1.2 * max(won, needed)), ylim=(-0.6, 0.9), yticks=[])
    axes.set_xlabel("the most that bets against the model have won, as a power of ten")
    axes.legend(loc="upper center", ncols=2, frameon=False, fontsize=8, columnspacing=1)


def calibration(axes: "Axes", bins: np.ndarray) -> None:
    """Observed frequency against predicted chance, from rows of (predicted, observed, cases)."""
    _title(axes, "Calibration of the conditionals")
    bins = np.reshape(bins, (-1, 3))
    predicted, observed, cases = bins[bins[:, 2] > 0].T
    if not len(cases):
        return _nothing(axes, "No conditionals were binned")
    error = 2 * np.sqrt(np.clip(predicted * (1 - predicted), 0, None) / cases)
    error = np.minimum(error, np.clip([observed, 1 - observed], 0, None))
    axes.axline((predicted[0], predicted[0]), slope=1, color=NEUTRAL, label="perfect")
    axes.errorbar(
        predicted, observed, error, fmt="o-", color=INK, markersize=4, linewidth=1,
        label="the data, ± 2 binomial errors",
    )  # fmt: skip
    axes.set(xlabel="chance that the model gives", ylabel="observed frequency")
    axes.legend(loc="upper left", frameon=False, fontsize=8)


def site_errors(
    axes: "Axes",
    scores: np.ndarray,
    names: Sequence[str],
    what: str = "Errors",
    unit: str = _SCORE_UNIT,
) -> None:
    """One bar for each site, in the same order as the rows of the pair map."""
    _title(axes, f"{what} at sites")
    scores = np.clip(scores, -_LARGEST_SCORE, _LARGEST_SCORE)
    sites = np.arange(len(scores))
    axes.axvspan(-2, 2, color=NEUTRAL, alpha=0.3, linewidth=0)
    colours = np.where(scores > 0, MORE, LESS).tolist()
    width = np.clip(200 / len(scores), 0.6, 14)
    axes.hlines(sites, 0, scores, colours, linewidth=width, rasterized=len(scores) > 1000)
    reach = 1.1 * max(3, np.abs(scores).max())
    axes.set(xlim=(-reach, reach), ylim=(len(scores) - 0.5, -0.5))
    axes.set_xlabel(f"{unit} (band: ± 2)", parse_math=False)
    _name_ticks(axes.yaxis, names)
    worst = int(np.abs(scores).argmax())
    if len(scores) > _MOST_TICKS and abs(scores[worst]) > 3:
        _mark(axes, (scores[worst], worst), shortened(names[worst]), left=scores[worst] > 0)


def pair_errors(
    axes: "Axes",
    scores: Any,
    names: Sequence[str],
    marked: Sequence[Sequence[int]],
    what: str = "Errors",
    unit: str = _SCORE_UNIT,
) -> None:
    """A map of the pairs' scores, with the first of the ``marked`` pairs circled."""
    from matplotlib import colormaps

    n_sites = len(names)
    _title(axes, f"{what} at pairs" + ", the worst in each cell" * (n_sites > _MOST_CELLS))
    image = pooled(scores, n_sites, min(n_sites, _MOST_CELLS)).clip(-_LARGEST_SCORE, _LARGEST_SCORE)
    # A floor on the range keeps noise pale.
    reach = max(5, np.nanmax(np.abs(image)))
    colours = colormaps["RdBu_r"].with_extremes(bad="#e4e4e4")
    extent = (-0.5, n_sites - 0.5, n_sites - 0.5, -0.5)
    drawn = axes.imshow(
        image, colours, vmin=-reach, vmax=reach, extent=extent, interpolation="nearest"
    )
    scale = axes.inset_axes((1.03, 0, 0.04, 1))
    axes.figure.colorbar(drawn, scale).set_label(unit, parse_math=False)
    _name_ticks(axes.yaxis, names)
    _name_ticks(axes.xaxis, names, rotation=90)
    for rank, (first, second) in enumerate(marked[:_MOST_MARKS]):
        label = "" if rank or n_sites <= _MOST_TICKS else ", ".join(
            shortened(names[site]) for site in (first, second)
        )  # fmt: skip
        _mark(axes, (second, first), label, left=second > n_sites / 2)


def findings(
    axes: "Axes", labels: Sequence[str], scores: Sequence[float], unit: str = _SCORE_UNIT
) -> None:
    """One bar for each of the leading findings."""
    _title(axes, "Leading findings")
    if not labels:
        return _nothing(axes, "No findings")
    lengths = np.clip(scores[:_MOST_BARS], -_LARGEST_SCORE, _LARGEST_SCORE)
    axes.barh(range(len(lengths)), lengths, 0.35, color=np.where(lengths > 0, MORE, LESS).tolist())
    for rank, label in enumerate(labels[:_MOST_BARS]):
        place: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "in_layout": False}
        axes.text(0.01, rank - 0.25, shortened(label, 70), fontsize=8, parse_math=False, **place)
    axes.set(ylim=(max(len(lengths), _MOST_BARS // 2) - 0.5, -0.7), yticks=[])
    axes.set_xlabel(unit, parse_math=False)
    axes.spines["left"].set_visible(False)


def ranking(
    axes: "Axes", names: Sequence[str], behind: np.ndarray, errors: np.ndarray, unit: str
) -> None:
    """How far each model lies behind the best, with two standard errors either way."""
    _title(axes, "Distance behind the best model (± 2 standard errors)")
    axes.axvline(0, color=NEUTRAL)
    shown = np.isfinite(behind) & np.isfinite(errors)
    axes.errorbar(behind[shown], np.flatnonzero(shown), xerr=2 * errors[shown], fmt="o", color=INK)
    axes.set(ylim=(len(names) - 0.5, -0.5), xlabel=unit)
    axes.set_yticks(range(len(names)), list(map(shortened, names)), parse_math=False)


def _title(axes: "Axes", text: str) -> None:
    axes.set_title(text, loc="left", fontsize=11, fontweight="bold", pad=10)
    axes.spines[["top", "right"]].set_visible(False)


def _nothing(axes: "Axes", reason: str) -> None:
    axes.text(0.5, 0.5, reason, ha="center", va="center", color="grey", transform=axes.transAxes)
    axes.set_axis_off()


def shortened(name: str, longest: int = _LONGEST_NAME) -> str:
    """Both ends of a long name, since names often differ only at one of them."""
    name, half = printable(name), longest // 2
    return name if len(name) <= longest else f"{name[:half]}…{name[1 - half :]}"


def _name_ticks(axis: "Axis", names: Sequence[str], rotation: float = 0) -> None:
    from matplotlib.ticker import MaxNLocator

    sites = list(range(len(names)))
    if len(names) > _MOST_TICKS:
        ticks = MaxNLocator(10, steps=[1, 2, 5, 10]).tick_values(0, len(names) - 1)
        sites = [int(tick) for tick in ticks if 0 <= tick < len(names)]
    labels = [shortened(names[site]) for site in sites]
    axis.set_ticks(sites, labels, parse_math=False, fontsize=8, rotation=rotation)


def _mark(axes: "Axes", point: tuple[float, float], label: str, *, left: bool) -> None:
    # Two rings, so that one shows on a dark cell and one on a pale cell.
    for size, colour in ((8, "white"), (10, INK)):
        axes.plot(*point, "o", markersize=size, fillstyle="none", color=colour, clip_on=False)
    axes.annotate(
        label,
        point,
        (-9 if left else 9, -9),
        textcoords="offset points",
        ha="right" if left else "left",
        va="top",
        fontsize=8,
        parse_math=False,
        in_layout=False,
        bbox={"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5},
    )
