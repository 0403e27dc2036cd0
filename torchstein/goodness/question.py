"""Which question a test answers: did this model produce the rows, or could one of its family?"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.wording import count
from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.table import Data, are_named
from torchstein.fitting.family import on_own_graph
from torchstein.fitting.flat import n_parameters, trainable
from torchstein.fitting.overlap import overlaps_training
from torchstein.goodness.rows import Rows
from torchstein.model import Model
from torchstein.results.types import Asked

#: A user's own fit, from complete codes to a model.
Refit = Callable[[Tensor], Model]


@dataclass(frozen=True)
class Question:
    """What a test asks.

    Attributes:
        model: The model under test, or a member of the family.
        family: Whether any model of its family may have produced the rows.
        held_out: Whether the model was fitted to other rows, so that its family is asked about
            too if it is rejected.
        refit: The user's own fit, in place of the family's.
        notes: What the verdict should add, in sentences.
        samples: The names of samples that are compared with each other, and not with the model.
    """

    model: Model
    family: bool = False
    held_out: bool = False
    refit: Refit | None = None
    notes: tuple[str, ...] = ()
    samples: tuple[str, ...] = ()

    @property
    def word(self) -> Asked:
        """The question in one word."""
        if self.samples:
            return "interactions" if self.family else "difference"
        return "family" if self.family else "model"

    @property
    def claim(self) -> str:
        """The hypothesis, with the name of the family and its graph."""
        model, name = self.model, type(self.model).__name__
        if (base := model.typical()) is not model:
            name = f"conditional {type(base).__name__}"
        if self.samples and self.family:
            return (
                f"The samples share the interactions of this {name} family, with their own fields"
            )
        if self.samples:
            return "The samples were drawn from one and the same law"
        if not self.family:
            noun = name if name.endswith("Model") else f"{name} model"
            return f"The rows were drawn from this {noun}, with its parameters as given"
        claim = f"The rows were drawn from some model of this {name} family"
        if self.refit:
            return claim
        if model.tabular() and (graph := model.allowed_edges()) and len(graph[0]):
            n_edges, n_pairs = len(graph[0]), math.comb(model.n_sites, 2)
            share = "all" if n_edges == n_pairs else f"{n_edges:,} of"
            claim += f" on {share} {count(n_pairs, 'edge')}"
        n_free = min(n_parameters(model), sum(block.n_free for block in model.estimates()))
        return f"{claim}, with {count(n_free, 'parameter')}"


def choose_question(
    model: Model, rows: Rows, refit: Any, like: Any, generator: Generator
) -> Question:
    """The question that ``refit`` asks, or that suits the model's history."""
    recipe, name = model.recipe, type(model).__name__
    if recipe and recipe.parameters != parameter_fingerprint(model):
        recipe = None
    notes: tuple[str, ...] = ()
    if recipe and recipe.report.get("degenerate"):
        notes += (f"The fitted model is degenerate: {recipe.report['reason']}.",)
    if refit is False or (refit is None and recipe is None):
        if refit is None and model.recipe:
            notes += ("The model has changed since it was fitted, so it is tested as given.",)
        return Question(model, notes=notes)
    model.check_joint("refit=")
    if callable(refit):
        notes += ("The level of a test that repeats your own fit is not known.",)
        return Question(model, True, refit=own_refit(refit, model, rows.data, like), notes=notes)
    if not trainable(model):
        raise ValueError(
            f"refit=True needs parameters to fit, and this {name} has none; "
            "pass refit=False, or a function that fits it"
        )
    if refit == "graph":
        notes += (
            "If these rows chose the graph, they left out the edges that looked weakest in them, "
            "so a graph that misses none is rejected less often than the level allows.",
        )
        return Question(on_own_graph(model, rows.data), True, notes=notes)
    if refit is None and recipe:
        if recipe.tool:
            raise ValueError(
                f"this model was fitted by {recipe.tool}, which does not record its training rows. "
                "Pass refit=True to test its family, if it was fitted to these rows, or "
                "refit=False to test this very model on other rows"
            )
        if rows.tally or not overlaps_training(model, rows.given or rows.data, generator):
            return Question(model, held_out=True, notes=notes)
    if recipe and recipe.report.get("n_terms"):
        notes += (
            "Most of these rows chose the model's terms, which flatters it. Test it on other rows.",
        )
    if recipe and (graph := model.allowed_edges()) and not graph[1].all():
        notes += (
            f"These rows chose a graph of {int(graph[1].sum()):,} edges, by a lasso or the like, "
            "but the family allows every edge that the fit was allowed. To ask whether that graph "
            "misses an edge, pass refit='graph' (--own-graph on the command line).",
        )
    return Question(model, True, notes=notes)


def own_refit(function: Callable[[Any], Any], model: Model, data: Data, like: Any) -> Refit:
    """A user's fit as a function of codes. It gets rows in the kind of table that ``like`` is."""

    def table(codes: Tensor) -> Any:
        if isinstance(like, Data) and model.tabular():
            return Data(codes, data.names, data.states, data.ordered, independent=True)
        values = model.decode(codes)
        if isinstance(like, Tensor) or not model.tabular():
            return values
        values = np.asarray(values.cpu() if isinstance(values, Tensor) else values)
        if hasattr(like, "columns"):
            import pandas as pd

            return pd.DataFrame(values, columns=data.names if are_named(data.names) else None)
        return values

    def refit(codes: Tensor) -> Model:
        with torch.inference_mode(False), torch.enable_grad():
            fitted = function(table(codes.clone()))
        if not isinstance(fitted, Model):
            raise ValueError(f"refit must return a torchstein Model, not {type(fitted).__name__}")
        if fitted.cardinalities != model.cardinalities:
            raise ValueError(
                "refit must return a model with the same sites and states as the one under test; "
                "pass states= to the fit, so that it keeps a state that some data set lacks"
            )
        # A function may train one model in place, again and again.
        return copy.deepcopy(fitted).to(model.device)

    return refit
