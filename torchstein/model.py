"""The base class of all models: one abstract method, and hooks with working defaults."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise, product
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Generator, Tensor, nn

from torchstein._support import graphs
from torchstein._support.limits import check_size, rows_per_piece
from torchstein._support.randomness import categorical, uniform
from torchstein.data.encoding import as_data, conform
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.recipe import Recipe
from torchstein.data.states import per_site
from torchstein.data.table import Data, decode, site_names
from torchstein.results.parameters import Estimates, table

if TYPE_CHECKING:
    from pandas import DataFrame

    from torchstein.fitting.errors import Training
    from torchstein.probes.base import Probes
    from torchstein.probes.indicators import Indicators

#: The hooks that state the law, each in its own form.
LAW = ("logits", "all_logits", "log_odds", "log_density")
# The hooks in which a family relies on its own form of the law.
_SHORTCUTS = (
    *(*LAW[1:], "log_factors", "interactions", "fast_loss", "general_loss", "estimators"),
    *("draw", "resample", "advance", "jump", "move", "versions", "fast_impute"),
    *("sums_out_missing", "shifted_sweep", "log_z", "refill", "leap", "anneal", "sweep_work"),
)


class Versions(NamedTuple):
    """Rows and their copies, which are exchangeable if the rows came from the model.

    Attributes:
        codes: (versions, rows, sites). Version 0 is the data.
        summaries: The family's own probes, each (versions, rows, probes).
        conditionals: From a model with no joint law, (rows, 2): the chance of the likeliest
            state at the row's tested site, and whether the row had that state.
        impossible: From a model that is not ``tabular``, (rows,): which have probability zero.
        evidence: Sums over the rows, from which ``likely_cause`` explains a rejection.
    """

    codes: Tensor
    summaries: dict[str, Tensor]
    conditionals: Tensor | None = None
    impossible: Tensor | None = None
    evidence: Tensor | None = None


class Model(nn.Module, ABC):
    """A law on rows of discrete sites, known through its conditionals μ_i(a | rest).

    A subclass supplies ``logits``. Every other method has a default built on it, which a
    family may replace with something faster. Codes are positions in ``states``. ``logits``
    gets them as int64, and the other hooks in any integer type.

    Args:
        n_sites: The number of sites.
        states: The values of the sites: a count, one list for all sites, or a list for each.
        names: The names of the sites. By default, their indices.

    >>> class Coins(Model):
    ...     def logits(self, codes, sites):
    ...         return torch.zeros(len(codes), len(sites), 2)
    >>> Coins(3, states=(0, 1)).prob_one([[0, 1, 1]])
    tensor([[0.5000, 0.5000, 0.5000]])
    """

    #: Whether one pass over all conditionals of all rows is too slow for the test to make.
    costly: bool = False

    #: How many earlier rows the law of a row depends on.
    lags: int = 0

    _anchor: Tensor
    _training: "Training | None" = None

    def __init__(
        self, n_sites: int, *, states: Any = (0, 1), names: Iterable[str] | None = None
    ) -> None:
        super().__init__()
        if n_sites < 1:
            raise ValueError(f"a model needs at least one site, not n_sites={n_sites}")
        check_size(1, n_sites)
        self.n_sites = n_sites
        self.names = site_names(names, n_sites)
        self.states = per_site(states, n_sites)
        self.cardinalities = tuple(map(len, self.states))
        self.n_states = max(self.cardinalities)
        self.recipe: Recipe | None = None
        # Follows .to(), so that a model without parameters has a device too.
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    def __init_subclass__(cls, **options: Any) -> None:
        """New ``logits``, also from a mixin, are another law: the old one's shortcuts go."""
        super().__init_subclass__(**options)
        laws = [k for k, base in enumerate(cls.__mro__) if "logits" in vars(base)]
        if len(laws) > 2 and cls.check_joint is Model.check_joint:
            newer = {name for base in cls.__mro__[: laws[0] + 1] for name in vars(base)}
            for name in set(_SHORTCUTS) - newer:
                setattr(cls, name, getattr(Model, name, None))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in LAW and callable(value):
            raise ValueError(
                f"{name} cannot be set on one model, whose other methods would keep the old law; "
                f"override logits in a subclass of {type(self).__name__}"
            )
        super().__setattr__(name, value)

    @abstractmethod
    def logits(self, codes: Tensor, sites: Tensor) -> Tensor:
        """(m, len(sites), q) conditional logits from (m, d) codes; -inf for impossible states."""

    # What users call

    def forward(self, x: Any) -> Tensor:
        """The same as ``conditionals``."""
        return self.conditionals(x)

    def conditionals(self, x: Any) -> Tensor:
        """(m, d, q): μ_i(a | rest) for every site i and state a."""
        probabilities = self.all_logits(self.complete_codes(x)).softmax(-1)
        if len(undefined := probabilities[..., 0].isnan().nonzero()):
            row, site = undefined[0].tolist()
            raise ValueError(
                f"row {row} leaves column {self.names[site]!r} no conditional law: "
                "its logits are all -inf, or not numbers"
            )
        return probabilities

    def prob_one(self, x: Any) -> Tensor:
        """(m, d): μ_i(upper state | rest), for binary models."""
        if self.n_states != 2:
            raise ValueError(
                f"prob_one needs binary sites, and this model has {self.n_states} states; "
                "use conditionals"
            )
        return self.conditionals(x)[..., 1]

    def summary(self) -> "DataFrame":
        """A named row for each parameter of a fit: ``estimate``, ``error``, ``low`` and ``high``.

        The errors and 95% intervals allow for the method, groups, weights, missing values and rows
        that depend on their neighbours. They take the graph as given: an edge that a lasso removed
        has none.
        """
        recipe = self.recipe
        if recipe is None or recipe.tool or recipe.parameters != parameter_fingerprint(self):
            raise ValueError("summary needs a model that fit made, and that has not changed since")
        if "errors" not in recipe.report:
            if self._training is None:
                raise ValueError(
                    "standard errors need the training rows, which a saved model does not hold; "
                    "call summary() after the fit and before saving, or fit again"
                )
            recipe.report.update(self._training.errors(self))
        with torch.no_grad():
            return table(self.estimates(), recipe.report["errors"], recipe.report.get("freedom"))

    @property
    def device(self) -> torch.device:
        """Where the model's work runs."""
        return next(chain(self.parameters(), reversed(list(self.buffers())))).device

    @property
    def dtype(self) -> torch.dtype:
        """The floating-point type of its parameters."""
        tensors = chain(self.parameters(), reversed(list(self.buffers())))
        return next(tensor.dtype for tensor in tensors if tensor.is_floating_point())

    def extra_repr(self) -> str:
        return f"sites={self.n_sites}, states={self.n_states}"

    # Rows in and out

    @classmethod
    def tabular(cls) -> bool:
        """Whether a row is a row of a table. Networks and sentences have only their own probes."""
        return True

    def encode(self, x: Any) -> Data:
        """Users' rows as checked ``Data``, in this model's sites and states and on its device."""
        coding = self.recipe.coding if self.recipe else ""
        return conform(x, self.names, self.states, coding).to(self.device)

    def prompted(self, x: Any, prompts: Any) -> Data:
        """``encode`` for sequences that follow ``prompts``, which were given rather than drawn."""
        raise ValueError(f"prompts= is for Autoregressive and CausalLM, not {type(self).__name__}")

    def has_columns(self) -> bool:
        """Whether all rows have the same sites. Batches of sentences differ in width."""
        return True

    def complete_codes(self, x: Any) -> Tensor:
        """The codes of rows that must have no missing value."""
        data = self.encode(x)
        if data.n_missing:
            row, site = data.missing.nonzero()[0].tolist()
            raise ValueError(f"row {row} has a missing value in column {data.names[site]!r}")
        return data.codes

    def decode(self, codes: Tensor) -> Tensor | np.ndarray:
        """Codes as the model's own states: a tensor for numbers, an array for text."""
        return decode(codes, self.states, self.dtype)

    # Covariates

    def with_inputs(self, data: Data, further: int = 0) -> Data:
        """``data`` with the covariates and history that the law needs, and ``further`` lags."""
        if data.covariates and not self.tabular():
            raise ValueError(
                f"{type(self).__name__} has no rows in a table, so it takes no covariates"
            )
        return replace(data, covariates=data.covariates.matched(())) if data.covariates else data

    def placed(self, covariates: Any) -> tuple[Self, Any]:
        """The model with ``covariates`` if they belong to its sites, and those that are left."""
        return self, covariates

    def given(self, covariates: Any) -> Self:
        """The law of rows with these covariates. Its hooks take those rows, or stacks of them."""
        return self

    def at(self, rows: Tensor) -> Self:
        """A model from ``given``, for the rows at these positions in such a stack."""
        return self

    def typical(self) -> "Model":
        """One law that stands for those of all rows, where moves and probes are chosen."""
        return self

    def log_sums(self, holed: Tensor, effort: float = 1.0) -> Tensor | None:
        """For a model from ``given``: log Σ exp ``log_density`` over each row's completions."""
        return None

    # Conditionals and structure

    def check_joint(self, task: str) -> None:
        """Raise ``ValueError`` if the conditionals come from no joint law, which ``task`` needs."""

    def all_logits(self, codes: Tensor) -> Tensor:
        """(m, d, q): the logits at every site."""
        return self.logits(codes.long(), torch.arange(self.n_sites, device=codes.device))

    def log_odds(self, codes: Tensor) -> Tensor:
        """(m, d): the logit of the upper state less that of the lower, for binary models."""
        logits = self.all_logits(codes)
        return logits[..., 1] - logits[..., 0]

    def log_density(self, codes: Tensor) -> Tensor:
        """(m,): log μ up to a constant, and -inf for impossible rows.

        The default adds up conditional odds on a path from the row of zeros (Brook's lemma).
        With hard zeros that path can be blocked, which gives NaN.
        """
        path = torch.zeros_like(codes, dtype=torch.long)
        total = torch.zeros(len(codes), dtype=self.dtype, device=codes.device)
        for sites in self.colour_classes():
            logits, target = self.logits(path, sites), codes[:, sites].long()
            total = total + (logits.gather(2, target[..., None])[..., 0] - logits[..., 0]).sum(1)
            # A backward pass may still need the codes that logits got.
            path = path.clone() if logits.requires_grad else path
            path.index_copy_(1, sites, target)
        return total.masked_fill(total == torch.inf, torch.nan)

    def log_z(self) -> float | None:
        """log Σ exp ``log_density`` over all rows, by the family's own exact route, or None."""
        return None

    def log_z_share(self) -> float:
        """The work of ``log_z``, as a share of the most that it would take on."""
        return 0.0

    def interactions(self) -> tuple[Tensor, Tensor] | None:
        """The (edges, 2) pairs i < j that interact, and their (edges,) positive strengths.

        None means that any pair may, with strengths unknown.
        """
        return None

    def log_factors(self) -> list[tuple[Tensor, Tensor]] | None:
        """log μ as a sum of small tables, which lets ``bound`` work at any size; None if unknown.

        Each entry is a batch: (n, k) distinct sites, and their (n, q_1, ..., q_k) float64 tables.
        Scopes may repeat, and entries beyond a site's own states are ignored.
        """
        return None

    def colour_classes(self) -> tuple[Tensor, ...]:
        """Sets of sites that are independent of each other given the rest."""
        graph = self.interactions()
        classes = graphs.colour_classes(graph[0] if graph else None, self.n_sites)
        device = self.device
        return classes if device.type == "cpu" else tuple(sites.to(device) for sites in classes)

    # Moves. Each returns new codes of the same type, and leaves μ stationary.

    def draw(self, n_rows: int, generator: Generator) -> Tensor | None:
        """Codes of independent rows by the family's own route, or None to run chains."""
        return None

    def initial_codes(self, n_rows: int, generator: Generator) -> Tensor:
        """Widely spread rows to start chains from."""
        sizes = torch.tensor(self.cardinalities, device=generator.device)
        return (uniform((n_rows, self.n_sites), generator) * sizes).long()

    @torch.no_grad()
    def resample(
        self,
        codes: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        """Redraw each colour class in turn. ``beta`` gives each row an inverse temperature > 0."""
        result = codes.to(torch.long, copy=True)
        step = rows_per_piece(max(map(len, classes), default=1) * self.n_states)
        for start in range(0, len(codes), step):
            rows = result[start : start + step]
            model = self.at(torch.arange(start, start + len(rows), device=rows.device))
            for sites in classes:
                logits = model.logits(rows, sites)
                if beta is not None:
                    logits = logits * beta[start : start + step, None, None]
                rows[:, sites] = categorical(logits, generator)
        return result.to(codes.dtype)

    @torch.no_grad()
    def refill(
        self,
        codes: Tensor,
        free: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None = None,
    ) -> Tensor:
        """``resample`` that changes only the cells where the (m, d) mask ``free`` is true."""
        result = codes.to(torch.long, copy=True)
        for sites in classes:
            holed = free[:, sites].any(1).nonzero()[:, 0]
            for rows in filter(len, holed.split(rows_per_piece(len(sites) * self.n_states))):
                current = result[rows]
                logits = self.at(rows).logits(current, sites)
                logits = logits if beta is None else logits * beta[rows, None, None]
                drawn = categorical(logits, generator)
                kept = ~free[rows[:, None], sites]
                result[rows[:, None], sites] = torch.where(kept, current[:, sites], drawn)
        return result.to(codes.dtype)

    def shifted_sweep(
        self,
        codes: Tensor,
        shifts: Tensor,
        classes: Sequence[Tensor],
        generator: Generator,
        beta: Tensor | None,
        free: Tensor | None,
    ) -> Tensor | None:
        """A fast ``refill``, with ``shifts[row % len(shifts)]`` added to the log odds or logits."""
        return None

    def sweep_work(self) -> float:
        """Roughly the nanoseconds of one row's sweep, among a few hundred. It sets budgets."""
        return self.n_sites * self.n_states * (250 + self.n_sites / 4)

    def advance(self, codes: Tensor, sweeps: int, generator: Generator) -> Tensor:
        """The family's fastest way to mix, for about the work of ``sweeps`` sweeps."""
        return self.resample(codes, self.colour_classes() * sweeps, generator)

    @torch.no_grad()
    def jump(self, codes: Tensor, generator: Generator) -> Tensor:
        """Swap two states at all sites at once, by Barker's rule, to cross between modes."""
        shared = min(self.cardinalities)
        if shared < 2:
            return codes
        first, offset = uniform((2, len(codes), 1), generator)
        first = (first * shared).long()
        second = (first + 1 + (offset * (shared - 1)).long()) % shared
        first, second = first.to(codes.dtype), second.to(codes.dtype)
        swapped = codes ^ ((codes == first) | (codes == second)) * (first ^ second)
        gain = self.log_density(swapped) - self.log_density(codes)
        accept = gain.isfinite() & (uniform(gain.shape, generator) < gain.sigmoid())
        return codes ^ (codes ^ swapped) * accept[:, None]

    def move(self, codes: Tensor, generator: Generator) -> Tensor:
        """A short reversible move: its steps read the same forwards and backwards."""
        classes = self.colour_classes()
        there_and_back = classes[1:] + classes[-2::-1]
        order = classes[:1] + there_and_back * (2 if len(classes) <= 4 else 1)
        return self.resample(codes, order, generator)

    def leap(self, codes: Tensor, generator: Generator) -> Tensor:
        """A reversible move that is dearer than ``move``, and goes further."""
        return self.move(codes, generator)

    @torch.no_grad()
    def anneal(
        self,
        codes: Tensor,
        betas: Sequence[float],
        generator: Generator,
        free: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Carry rows through laws f_β between f_0 = 1 and f_1 = exp ``log_density``.

        Rows are updated at each β but the first and last. Falling ``betas`` must give the time
        reversal of rising ones.

        Returns:
            The codes, and their (m,) float64 log weights: the sum of the steps in log f_β.
        """
        classes = self.colour_classes()[:: 1 if betas[0] <= betas[-1] else -1]
        weights = torch.zeros(len(codes), dtype=torch.float64, device=codes.device)
        for step, (before, after) in enumerate(pairwise(betas)):
            beta = torch.full((len(codes),), before, dtype=self.dtype, device=codes.device)
            if step and free is None:
                codes = self.resample(codes, classes, generator, beta)
            elif step and free is not None:
                codes = self.refill(codes, free, classes, generator, beta)
            weights.add_(self.log_density(codes), alpha=after - before)
        return codes, weights

    # The test

    def versions(
        self, codes: Tensor, n_copies: int, generator: Generator, *, local: bool = False
    ) -> Versions:
        """Each row, and copies that lie one move from a hub that lies one move from the row.

        Unless it must stay ``local``, the move has a ``jump`` at each end.
        """

        def move(rows: Tensor) -> Tensor:
            if local:
                return self.move(rows, generator)
            return self.jump(self.move(self.jump(rows, generator), generator), generator)

        return self.versions_by(move, codes, n_copies)

    def versions_by(
        self, move: Callable[[Tensor], Tensor], codes: Tensor, n_copies: int
    ) -> Versions:
        """``versions`` by any reversible move."""
        rows = torch.cat([codes, move(move(codes).repeat(n_copies, 1))])
        shape = (n_copies + 1, len(codes))
        summaries = {
            kind: value.unflatten(0, shape) for kind, value in self.summaries(rows).items()
        }
        return Versions(rows.unflatten(0, shape), summaries)

    def exchangeable(self) -> bool:
        """Whether whole rows are exchangeable with their ``versions``, and not only ``steps``."""
        return True

    def steps(
        self, codes: Tensor, n_copies: int, generator: Generator
    ) -> tuple[dict[str, Tensor], Tensor]:
        """``summaries`` in parts, each of whose versions are exchangeable given all earlier parts.

        Returns:
            For each kind, (probes, parts, versions) sums, and the (parts,) size of each.
        """
        raise NotImplementedError

    def summaries(self, codes: Tensor) -> dict[str, Tensor]:
        """The family's own probes: for each kind, (m, probes) raw statistics of the rows."""
        return {}

    def own_probes(self, indicators: "Indicators") -> "list[Probes]":
        """Families of probes that only this model needs, with residual forms of their own."""
        return []

    def summary_name(self, kind: str, index: int) -> str:
        """What a finding calls one of the ``summaries``."""
        return f"{kind} {index}"

    def likely_cause(self, evidence: Tensor, score: float) -> str:
        """What would explain a finding of ``score`` deviations, by ``Versions.evidence``."""
        return ""

    def describe_rows(self, n_rows: int) -> str:
        """What a verdict calls the data, where "rows of sites" does not suit it."""
        return ""

    # Fitting

    @classmethod
    def training_data(cls, x: Any, **options: Any) -> Data:
        """Users' rows as ``Data``, before there is a model whose states they could take."""
        return as_data(x, **options)

    @classmethod
    def blank(cls, data: Data, edges: Tensor | None = None, **options: Any) -> Self:
        """The model that a fit starts from, with the data's names and states.

        ``edges`` are the pairs that may interact; None allows all.
        """
        raise ValueError(
            f"{cls.__name__} cannot be built from data alone; give fit a model to start from"
        )

    def on_edges(self, data: Data, edges: Tensor) -> Self:
        """The model that a fit of this family starts from, if only ``edges`` may interact."""
        return self.blank(data, edges).to(self.device, self.dtype)

    def penalised(self) -> list[nn.Parameter]:
        """The parameters that ``l1`` and ``l2`` act on: interactions, not fields."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def estimates(self) -> list[Estimates]:
        """The parameters as ``summary`` names them. By default, by their attributes and indices."""
        indices = ((name, p, product(*map(range, p.shape))) for name, p in self.named_parameters())
        return [Estimates(n, p, (", ".join(map(str, i)) for i in each)) for n, p, each in indices]

    def estimators(self) -> Mapping[str, Callable[..., Any]]:
        """The family's own fitting methods, by name. They add to or replace the general ones.

        Each is called as ``estimator(data, l1=, l2=, generator=, **options)``, fits this model
        in place, and may return a dict for ``recipe.report``. If the first has the name of a
        general method, it is the family's default.
        """
        return {}

    def sums_out_missing(self) -> bool:
        """Whether ``log_density``, ``fast_loss`` and ``estimators`` take missing values as is.

        Such a family's ``fast_loss`` is its exact likelihood, which its default fit maximises,
        and allows frozen parameters.
        """
        return False

    def allowed_edges(self) -> tuple[Tensor, Tensor] | None:
        """The (edges, 2) pairs that a fit may couple directly, and which of them it has."""
        graph = self.interactions()
        return graph and (graph[0], graph[1] > 0)

    def absorbed_probes(self) -> frozenset[str]:
        """The kinds of probe that a fit sets to about zero, which a family test leaves out."""
        return frozenset()

    # Saving

    def config(self) -> dict[str, Any]:
        """Tensors and JSON values from which ``from_config`` builds the same model again."""
        raise ValueError(
            f"{type(self).__name__} is defined by code, which a model file never holds; "
            "save its state_dict() instead"
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """The model that ``config`` describes."""
        return cls(**config)


def has_joint(model: Model) -> bool:
    """Whether ``model.check_joint`` passes, for callers that have another way if it does not."""
    try:
        model.check_joint("this")
    except ValueError:
        return False
    return True
