"""What a test returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from torchstein._support.jsonable import jsonable
from torchstein._support.later import NOTHING, Later
from torchstein.results import differences, network, pages, plots, verdict
from torchstein.results.pair_scores import scored_pairs, strongest_pairs, unsigned

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from torch import Tensor

LEVEL = 0.05

Route = Literal["exact", "anytime", "kdsd", "signs", "jackknife", "simulation", "permutation"]
Asked = Literal["model", "family", "difference", "interactions"]

# Beyond this many sites, ``to_dict`` lists only the strongest pairs.
_FULL_MATRIX_SITES = 500
_LISTED_PAIRS = 10_000


class Size(NamedTuple):
    """A term's coefficient, and its 95% interval."""

    estimate: float
    interval: tuple[float, float]


class Network(NamedTuple):
    """A model's strongest (edges, 2) pairs, their strengths, and their signs or else zeros."""

    edges: np.ndarray
    strengths: np.ndarray
    signs: np.ndarray


class Sizes(NamedTuple):
    """What a result finds only when it is asked. ``gain`` is the model's, over independence."""

    error_bounds: Later[dict[str, tuple[float, float]] | None] = NOTHING
    excess_loss: Later[tuple[float, float] | None] = NOTHING
    gain: Later[float | None] = NOTHING
    network: Later[Network | None] = NOTHING


@dataclass(frozen=True)
class Finding:
    """One place where the model fails, significant after adjusting for all that were searched.

    Attributes:
        kind: "site", "pair", "triple", "interaction" (more sites), "slope", "scale",
            "strength", "population", "distance", "region", "spread", "mode", "row", "impossible",
            or a family's own kind.
        sites: The sites' indices, sorted; empty for a probe of the whole row.
        names: Their names.
        pvalue: Adjusted for the whole search.
        direction: +1 where the data has more of it than the model expects, and -1 for less.
        score: How many standard deviations the data lies from the model.
        description: What was measured, in words.
        observed: Its mean over the rows.
        expected: Its mean under the model, from rows that are drawn for the purpose.
        states: For sites with more than two states, the ones concerned.
        covariates: For the kind "covariate", its name. An earlier row's is "site at lag k".
        rows: For findings about single rows, their indices.
        sample: From ``difference_test``, the sample that ``observed`` and ``direction`` concern.
            The other samples then take the model's place.
        example: For a mode, a typical row of it, in the model's states.
        cells: Where sites have more than two states, the ``states`` and ``direction`` of every
            cell of their table that stands out. The other attributes describe the first.
    """

    kind: str
    sites: tuple[int, ...]
    names: tuple[str, ...]
    pvalue: float
    direction: int
    score: float
    description: str
    observed: float
    expected: float
    states: tuple[Any, ...] = ()
    rows: tuple[int, ...] = ()
    covariates: tuple[str, ...] = ()
    sample: str | None = None
    example: tuple[Any, ...] = ()
    cells: tuple[tuple[tuple[Any, ...], int], ...] = ()
    _size: Later[Size | None] = field(default=NOTHING, repr=False, compare=False)

    @property
    def size(self) -> float | None:
        """The coefficient of the term that would mend it, if it is about sites or the scale.

        It is a log odds for a site, a log odds ratio for a pair, and the next difference for more
        sites. For the scale it is β − 1, where β log μ fits best.
        """
        return size.estimate if (size := self._size.get()) else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """A 95% interval for ``size``, which allows for the finding's having been selected."""
        return size.interval if (size := self._size.get()) else None

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, as values that strict JSON can hold."""
        return jsonable(self) | jsonable({"size": self.size, "interval": self.interval})


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """The outcome of a goodness-of-fit test. A quantity that its route did not compute is None.

    Attributes:
        statistic: The test statistic; larger is worse.
        pvalue: The chance of a statistic at least as large, under ``hypothesis``.
        null_distribution: The statistic in each bootstrap draw.
        hypothesis: The question that was tested and the route to the p-value, in words.
        question: The same in one word: this "model", or some model of its "family".
            Between samples, it is any "difference", or one in their "interactions".
        route: How p was found: the "exact" bootstrap, flipped "signs", the "jackknife",
            "simulation" of data sets, "permutation", the published bootstrap of "kdsd", or
            "anytime" bets.
        n_rows: The number of rows given.
        rows_used: How many of them entered the statistic.
        effective_rows: How many independent, equally weighted rows they are worth.
        names: The sites' names.
        findings: Where the model fails, strongest first.
        site_scores: (d,) standardised errors. For binary sites, positive means too many ones.
        pair_scores: (d, d) standardised errors; a SciPy sparse array beyond 2,048 sites.
        discrepancy: The Glauber-Stein discrepancy D, estimated within blocks of rows.
        gap: A 95% lower confidence bound on the mean total variation between the model's
            conditionals and the data's.
        calibration: (bins, 3): mean predicted chance, observed frequency, and number of cases.
        family_pvalue: The p-value of the family, where it was tested.
        n_missing: The number of missing values.
        obstacle: Why the test cannot decide, where ``decided`` is False.
        notes: What else was done to the rows, or left out, in sentences.
        effect_size: The misfit per row in the sites and pairs, which is 0 for a right model.
        effect_error: Its standard error.
        log_likelihood: From a ``Monitor``, the rows' mean log-probability in nats.
        likelihood_error: The error that annealing adds to it, which is 0 where it is exact.
        family_resamples: The number of bootstrap draws behind ``family_pvalue``.
        data_description: Such as "1 network of 36 nodes", where rows and sites would mislead.
        samples: The names of the samples, from ``difference_test``.
        tolerance: The largest standardised error that was declared not to matter.
    """

    statistic: float
    pvalue: float
    null_distribution: np.ndarray
    hypothesis: str
    question: Asked
    route: Route
    n_rows: int
    rows_used: int
    effective_rows: float
    names: tuple[str, ...]
    findings: tuple[Finding, ...]
    site_scores: np.ndarray
    pair_scores: Any
    discrepancy: float | None
    gap: float | None
    calibration: np.ndarray
    family_pvalue: float | None = None
    n_missing: int = 0
    obstacle: str | None = None
    notes: tuple[str, ...] = ()
    effect_size: float | None = None
    effect_error: float | None = None
    log_likelihood: float | None = None
    likelihood_error: float | None = None
    family_resamples: int = 0
    data_description: str = ""
    samples: tuple[str, ...] = ()
    tolerance: float | None = None
    _sizes: Sizes = Sizes()  # noqa: RUF009

    @property
    def error_bounds(self) -> dict[str, tuple[float, float]] | None:
        """By kind of probe, a 95% interval for its largest standardised error.

        That is |data's mean − model's mean| ÷ the model's standard deviation for one row. The kinds
        are "site", "pair", "triple", "interaction", "population" and "scale".
        """
        return self._sizes.error_bounds.get()

    @property
    def close(self) -> bool | None:
        """Whether every error searched is shown to lie within ``tolerance``, if one was given."""
        if self.tolerance is None:
            return None
        highs = [high for _, high in (self.error_bounds or {}).values()]
        return bool(highs) and max(highs) <= self.tolerance

    @property
    def excess_loss(self) -> tuple[float, float] | None:
        """Nats a row that a corrected model gains on held-out rows, and a 95% lower bound."""
        return self._sizes.excess_loss.get()

    @property
    def excess_share(self) -> float | None:
        """That gain, as a share of the model's own over independent sites, if it has one."""
        gain = self.excess_loss and self._sizes.gain.get()
        return self.excess_loss[0] / gain if self.excess_loss and gain else None

    @property
    def decided(self) -> bool:
        """Whether the test could tell. If not, ``pvalue`` is 1 and ``obstacle`` says why."""
        return self.obstacle is None

    def __repr__(self) -> str:
        return verdict.as_text(verdict.describe(self, LEVEL))

    def _repr_html_(self) -> str:
        return pages.render("verdict.html", verdict=verdict.describe(self, LEVEL))

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, as values that strict JSON can hold; infinities become None.

        Up to 500 sites, ``pair_scores`` is the whole matrix. Beyond, it is a dict of ``shape``,
        ``rows``, ``columns`` and ``values``, for the 10,000 strongest pairs.
        """
        pairs = self.pair_scores
        if max(pairs.shape) > _FULL_MATRIX_SITES:
            rows, columns, values = strongest_pairs(pairs, _LISTED_PAIRS)
            pairs = {"shape": pairs.shape, "rows": rows, "columns": columns, "values": values}
        elif hasattr(pairs, "toarray"):
            pairs = pairs.toarray()
        derived = ("decided", "error_bounds", "close", "excess_loss", "excess_share")
        more = {name: getattr(self, name) for name in derived}
        more["findings"] = [finding.to_dict() for finding in self.findings]
        return jsonable(replace(self, pair_scores=pairs)) | jsonable(more)

    def plot_network(self, figure: "Figure | None" = None) -> "Figure":
        """The model's strongest couplings, with the findings drawn on them and numbered.

        Args:
            figure: An empty figure to draw in. By default, a new one from pyplot.
        """
        if (graph := self._sizes.network.get()) is None:
            raise ValueError("this result holds no network; it takes a decided test of a table")
        figure = plots.prepare(figure, (8, 7))
        network.draw(figure.subplots(), graph, self.findings, self.names)
        return figure

    def plot(self, figure: "Figure | None" = None) -> "Figure":
        """The bootstrap distribution, the calibration curve, and the errors of sites and pairs.

        A fit may leave nothing to score at sites or pairs. The findings then take their place.
        The anytime test makes no draws, and shows its evidence instead.

        Args:
            figure: An empty figure to draw in. By default, a new one from pyplot.
        """
        if self.samples:
            return differences.plot(self, figure, LEVEL)
        words: dict[str, Any] = {"names": self.names}
        if unsigned(self.site_scores, self.pair_scores):
            words["unit"] = "size of the error, in standard deviations"
        below: list[Callable[[Any], None]] = []
        if np.any(self.site_scores):
            below.append(partial(plots.site_errors, scores=self.site_scores, **words))
        if len(scored_pairs(self.pair_scores)[0]):
            pairs = [finding.sites for finding in self.findings if len(finding.sites) == 2]
            below.append(partial(plots.pair_errors, scores=self.pair_scores, marked=pairs, **words))
        height = 5 if below else 3.5 if self.findings else 1
        if len(below) < 2:
            labels = [f"{verdict.place_of(one)}: {one.description}" for one in self.findings]
            scores = [finding.score for finding in self.findings]
            below.insert(0, partial(plots.findings, labels=labels, scores=scores))
        figure = plots.prepare(figure, (11, 3.5 + height))
        grid = figure.add_gridspec(2, 2, height_ratios=(3.5, height), hspace=0.06)
        draws = self.null_distribution if self.decided else np.empty(0)
        title = verdict.p_phrase(self.pvalue, len(draws), LEVEL) if self.decided else "undecided"
        if self.route == "anytime":
            plots.winnings(figure.add_subplot(grid[0, 0]), self.statistic, LEVEL, title)
        else:
            plots.bootstrap(figure.add_subplot(grid[0, 0]), draws, self.statistic, title)
        plots.calibration(figure.add_subplot(grid[0, 1]), self.calibration)
        for column, draw in enumerate(below):
            draw(figure.add_subplot(grid[1, column if len(below) == 2 else slice(None)]))
        return figure


def renumbered(result: Result, index: "Tensor") -> Result:
    """The result with the rows of its findings counted as ``index`` counts them."""
    findings = [
        replace(finding, rows=tuple(dict.fromkeys(index[list(finding.rows)].tolist())))
        if finding.rows
        else finding
        for finding in result.findings
    ]
    return replace(result, findings=tuple(findings))
