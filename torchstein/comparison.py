"""``compare``: which candidate best predicts rows that it was not fitted to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Generator, Tensor

from torchstein._support.checks import check_count
from torchstein._support.jsonable import jsonable
from torchstein._support.modes import plain_modes, thawed
from torchstein._support.progress import progress
from torchstein._support.randomness import Rng, make_generator
from torchstein._support.wording import count, printable
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.states import show
from torchstein.data.table import MISSING, Data, are_named
from torchstein.data.units import Units, checked_independent
from torchstein.fitting.entry import fit, repeat_fit
from torchstein.fitting.family import family_fit
from torchstein.fitting.overlap import overlaps_training
from torchstein.fitting.scoring import PairedLosses, deal_folds
from torchstein.likelihood.scores import LOSSES, LossName, Scores, checked_loss, scores
from torchstein.model import Model
from torchstein.models import family_named
from torchstein.results.types import LEVEL
from torchstein.sampling.vetting import vet

if TYPE_CHECKING:
    import pandas as pd

Candidate = Model | type[Model] | str


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Candidates ranked by their loss on rows that they were not fitted to.

    Attributes:
        table: A row for each candidate, best first. ``loss`` is the mean loss of a row,
            in nats. ``behind`` is its excess over the best, with a standard ``error`` and a
            ``pvalue``. ``scored`` says "as given" or "cross-validated".
        best: The name of the candidate with the least loss.
        pvalue: For the hypothesis that some other candidate is really at least as good.
        n_rows: The number of rows.
        n_units: The number of independent units among them: rows, groups or blocks.
        notes: What was done to the rows and the candidates, in sentences.
        loss: "pseudolikelihood" for −Σ_i log μ_i(x_i | rest), or "likelihood" for −log μ(x).
    """

    table: "pd.DataFrame"
    best: str
    pvalue: float
    n_rows: int
    n_units: int
    notes: tuple[str, ...] = ()
    loss: LossName = "pseudolikelihood"

    @property
    def significant(self) -> bool:
        """Whether the best candidate's lead over all the others is significant at 0.05."""
        return self.pvalue <= LEVEL

    @property
    def headline(self) -> str:
        """The outcome in one sentence."""
        best, rival = printable(self.best), printable(str(self.table["pvalue"].iloc[1:].idxmax()))
        if self.n_units == 1:
            return f"{best} predicts best, but one row or group cannot show that its lead is real."
        if self.significant:
            return f"{best} predicts best, and its lead is significant (p {_p(self.pvalue, '= ')})."
        return (
            f"{best} predicts best, but its lead over {rival} is not significant "
            f"(p {_p(self.pvalue, '= ')})."
        )

    def __repr__(self) -> str:
        return "\n\n".join([self.headline, self.shown().to_string(), "\n".join(self.notes)])

    def _repr_html_(self) -> str:
        from html import escape

        table = self.shown().to_html(border=0, classes="tex2jax_ignore mathjax_ignore")
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<div><p><strong>{escape(self.headline)}</strong></p>{table}{notes}</div>"

    def to_dict(self) -> dict[str, Any]:
        """The attributes by name, as values that strict JSON can hold. ``table`` lists rows."""
        rows = self.table.reset_index().to_dict("records")
        return jsonable(vars(self) | {"table": rows, "significant": self.significant})

    def shown(self) -> "pd.DataFrame":
        """``table`` as text, rounded for reading."""
        shown = self.table[["loss", "behind", "error"]].map("{:.4f}".format)
        shown = shown.assign(p=self.table["pvalue"].map(_p), scored=self.table["scored"])
        shown.iloc[0, 1:4] = ""
        if self.n_units == 1:
            shown[["error", "p"]] = ""
        return shown.rename(index=printable).rename_axis(None)


def _p(pvalue: float, equals: str = "") -> str:
    return "< 0.0001" if pvalue < 1e-4 else f"{equals}{pvalue:.2g}"


class _Entry(NamedTuple):
    """A candidate's rows, and either its fit to some of them or the model to score as it is."""

    data: Data
    model: Model | None
    refit: Callable[[Data], Model] | None = None
    note: str | None = None


@plain_modes()
def compare(
    candidates: Mapping[str, Candidate] | Sequence[Candidate],
    data: Any,
    *,
    loss: LossName = "pseudolikelihood",
    sites: Iterable[int | str] | slice | None = None,
    covariates: Any = None,
    groups: Any = None,
    weights: Any = None,
    counts: Any = None,
    independent: bool | None = None,
    refit: bool | None = None,
    n_folds: int = 5,
    rng: Rng = None,
) -> Comparison:
    """Rank by mean_rows [−Σ_i log μ_i(x_i | rest)] on held-out rows, and test the best one's lead.

    A family, or a model that ``fit`` made from these rows, is cross-validated: its fit is repeated
    without each fold, and scored on that fold. Any other model is scored as it is. The folds of a
    single network are sets of its dyads.

    Args:
        candidates: Two or more models, classes or names of families, in a list or by name.
        data: (rows, sites). Missing values are summed out.
        loss: "likelihood" ranks by −log μ(x) instead, which also judges the weights of modes.
            A note says so if the other loss would clearly rank two candidates the other way.
        sites: The columns to score, by name or index. The others then serve as covariates.
        covariates: For each row, numbers or labels. Each model takes those that it depends on,
            and a family is fitted with all. Rows that lack some model's lags count for none.
        groups: For each row, its independent unit. Without them, serial dependence is looked for
            and the rows are cut into blocks. No fold splits a group or a block.
        weights: The share of each row in the population.
        counts: How many times each row was seen.
        independent: True declares that the rows are independent, whatever their order or
            groups.
        refit: True cross-validates every model, and False scores every model as it is.
        n_folds: The number of folds.
        rng: The seed for the folds, the fits and missing values.

    >>> patterns, counts = [[0, 0], [0, 1], [1, 0], [1, 1]], [80, 20, 20, 80]
    >>> result = compare(["independent", "ising"], patterns, counts=counts, rng=0)
    >>> result.best, result.significant
    ('ising', True)
    """
    import pandas as pd

    n_folds, loss = check_count(n_folds, "n_folds", 2), checked_loss(loss)
    named = _by_name(candidates)
    models = [candidate for candidate in named.values() if isinstance(candidate, Model)]
    values = data.codes if isinstance(data, Data) else data
    device = models[0].device if models else values.device if torch.is_tensor(values) else "cpu"
    generator = make_generator(rng, "compare", device)
    marks = {"groups": groups, "weights": weights, "counts": counts, "covariates": covariates}
    entries = {
        name: _enter(name, candidate, data, marks, refit, generator)
        for name, candidate in named.items()
    }
    entries = _with_inputs(entries)
    rows = _common_rows(entries)
    found = Units.of(rows, checked_independent(independent) or None)
    units = found.labels(rows)
    n_units = int(units.max()) + 1
    crossed = [entry.refit is not None for entry in entries.values()]
    # A family without general probes shares its few parameters among all sites.
    by_site = len(rows) == 1 and not any(
        getattr(c, "tabular", Model.tabular)() for c in named.values()
    )
    if n_units < 2 and any(crossed) and not by_site:
        raise ValueError("cross-validation needs at least two independent rows or groups, not one")
    dealt = torch.arange(rows.n_sites, device=units.device) if by_site else units
    folds = deal_folds(dealt, min(n_folds, int(dealt.max()) + 1), generator)
    scored = None if sites is None else [rows.names[site] for site in rows.positions(sites)]
    each = [
        _score(entry, folds, by_site, _scored_sites(entry.data, rows, scored), loss, generator)
        for entry in progress(entries.values(), "Comparing")
    ]
    losses = torch.stack([one.losses for one in each], 1)
    noise = losses.new_tensor([[0.0] * len(each), [one.error for one in each]])

    def pair(name: LossName, picks: list[int]) -> PairedLosses:
        k, flags = LOSSES.index(name), [crossed[pick] for pick in picks]
        return PairedLosses.of(
            losses[k, picks], units, rows.weights, flags, bool(found.serial), noise[k, picks]
        )

    paired = pair(loss, list(range(len(each))))
    table = pd.DataFrame(paired._asdict(), index=pd.Index(list(entries), name="model"))
    table["scored"] = ["cross-validated" if flag else "as given" for flag in crossed]
    table = table.sort_values("loss", kind="stable")
    notes = _notes(loss, rows, found, n_units, int(folds.max()) + 1 if any(crossed) else 0)
    if by_site and any(crossed):
        notes.append("With one row, each fold is a set of sites that the fit saw as missing.")
    if scored:
        notes.append(f"Only {count(len(scored), 'site')} counted: {printable(show(scored))}.")
    notes += [entry.note for entry in entries.values() if entry.note]
    if noise[LOSSES.index(loss)].any():
        notes.append("Annealing estimated some likelihoods, and the errors allow for that.")
    notes += _disagreement(list(entries), paired.loss.argsort().tolist(), loss, pair)
    pvalue = float(table["pvalue"].iloc[1:].max())
    return Comparison(table, table.index[0], pvalue, len(rows), n_units, tuple(notes), loss)


def _by_name(candidates: Any) -> dict[str, Candidate]:
    if isinstance(candidates, Mapping):
        names, values = list(map(str, candidates)), list(candidates.values())
    else:
        values = list(candidates) if isinstance(candidates, list | tuple) else [candidates]
        names = [
            value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__)
            for value in values
        ]
    if len(values) < 2:
        raise ValueError("candidates must be a dict or a list of at least two models or families")
    if len(set(names)) < len(names):
        raise ValueError(f"candidates need distinct names, not {show(names)}; give them in a dict")
    return dict(zip(names, values, strict=True))


def _enter(
    name: str,
    candidate: Candidate,
    table: Any,
    marks: dict[str, Any],
    refit: bool | None,
    generator: Generator,
) -> _Entry:
    """Decide how a candidate can be scored fairly."""
    family = family_named(candidate) if isinstance(candidate, str) else candidate
    if not isinstance(family, Model):
        if not (isinstance(family, type) and issubclass(family, Model)):
            raise ValueError(
                f"candidate {name!r} is no model or family, but {type(family).__name__}"
            )
        data = family.training_data(table).annotate(**marks).to(generator.device)
        return _Entry(data, None, lambda rows: fit(family, rows, rng=generator))
    model, recipe = family, family.recipe
    model.check_joint("compare")
    if model.device != torch.empty(0, device=generator.device).device:
        raise ValueError(f"candidate {name!r} is on {model.device}; put all models on one device")
    vet(model)
    model, covariates = model.placed(marks["covariates"])
    data = model.encode(table).annotate(**marks | {"covariates": covariates})
    if refit is False:
        return _Entry(data, model)
    model = thawed(model) if refit or recipe else model
    if recipe is not None and not recipe.tool:
        if not refit and not overlaps_training(model, data, generator):
            return _Entry(data, model)
        if refit or recipe.parameters == parameter_fingerprint(model):
            return _Entry(data, model, lambda rows: repeat_fit(model, rows, generator))
        doubt = "has changed since it was fitted to these rows, so its recipe no longer makes it"
    elif refit:
        note = f"{printable(name)} has no recipe, so its family was fitted with the default ridge."
        return _Entry(data, model, lambda rows: family_fit(model, rows, generator, cold=True), note)
    elif recipe is None:
        note = (
            f"{printable(name)} has no recipe; its score is fair only if it never saw these rows."
        )
        return _Entry(data, model, None, note)
    else:
        doubt = f"was fitted by {recipe.tool}, perhaps to these rows, which would flatter it"
    raise ValueError(
        f"candidate {name!r} {doubt}; say refit=False if these rows are new to every model, "
        "or refit=True to cross-validate"
    )


def _with_inputs(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    """Each model's rows with its covariates and history, where every model has those."""
    tables = [e.model.with_inputs(e.data) if e.model else e.data for e in entries.values()]
    masks = [table.covariates.known for table in tables if table.covariates]
    if masks and not (known := torch.stack(masks).all(0)).all():
        tables = [table.take(known) for table in tables]
        if not known.any():
            raise ValueError("no row has all the earlier rows that the models' lags need")
    return {n: e._replace(data=t) for (n, e), t in zip(entries.items(), tables, strict=True)}


def _common_rows(entries: dict[str, _Entry]) -> Data:
    (first, entry), *others = entries.items()
    for name, other in others:
        ours, theirs = entry.data.names, other.data.names
        odd = sorted(set(ours) ^ set(theirs))
        if len(ours) != len(theirs) or (odd and are_named(ours) and are_named(theirs)):
            raise ValueError(
                f"candidates {first!r} and {name!r} must predict the same columns, "
                f"but only one of them has {show(odd)}"
            )
    return entry.data


def _scored_sites(data: Data, first: Data, names: list[str] | None) -> Tensor | None:
    """Where the first candidate's columns lie in another's data, which may order them its way."""
    if names is None:
        return None
    positions = (data if set(data.names) == set(first.names) else first).positions(names)
    return torch.tensor(positions, device=data.codes.device).unique()


def _score(
    entry: _Entry,
    folds: Tensor,
    by_site: bool,
    sites: Tensor | None,
    loss: LossName,
    generator: Generator,
) -> Scores:
    data, codes = entry.data, entry.data.codes
    if entry.refit is None:
        assert entry.model is not None
        return scores(entry.model, data, sites, loss, generator)
    losses, errors = codes.new_zeros(2, len(codes), dtype=torch.float64), []
    for fold in progress(range(int(folds.max()) + 1), "Cross-validating"):
        held = folds == fold
        if by_site:
            model = entry.refit(replace(data, codes=codes.masked_fill(held, MISSING)))
            hidden = held.nonzero()[:, 0] if sites is None else sites[held[sites]]
            part, error = scores(model, data, hidden, loss, generator)
            losses += part
        else:
            model = entry.refit(data.take(~held))
            losses[:, held], error = scores(model, data.take(held), sites, loss, generator)
        errors.append(error)
    return Scores(losses, sum(errors) / (1 if by_site else len(errors)))


def _disagreement(
    names: list[str],
    order: list[int],
    loss: LossName,
    pair: Callable[[LossName, list[int]], PairedLosses],
) -> list[str]:
    """A note on the first two candidates that the other loss clearly ranks the other way."""
    (other,) = set(LOSSES) - {loss}
    for ahead, behind in combinations(order, 2):
        found = pair(other, [ahead, behind])
        if found.behind[0] > 0 and found.pvalue[0] <= LEVEL:
            return [
                f"The two losses disagree: by the {other}, {printable(names[behind])} is ahead of "
                f"{printable(names[ahead])}, by {found.behind[0]:.3g} nats a row. The likelihood "
                "judges the rows that a model generates, and the pseudolikelihood how it predicts "
                "one site from the rest."
            ]
    return []


def _notes(loss: LossName, data: Data, units: Units, n_units: int, n_folds: int) -> list[str]:
    rows = count(len(data), "row" if data.weights is None else "weighted row")
    notes = [f"The loss is the negative log {loss} per row, in nats, over {rows}."]
    if n_folds:
        notes.append(f"Cross-validation used {n_folds} folds.")
    if n_units < len(data):
        kind = "block" if units.serial else "group"
        notes.append(f"The rows depend on each other, and count as {count(n_units, kind)}.")
    if data.n_missing:
        notes.append(f"Each model summed out the {count(data.n_missing, 'missing value')}.")
    return notes
