"""Which question a test answers: did this model produce the rows, or could one of its family?"""

import copy
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein.data.fingerprints import parameter_fingerprint
from torchstein.data.table import Data, are_named
from torchstein.fitting.flat import trainable
from torchstein.fitting.overlap import overlaps_training
from torchstein.goodness.family import Refit
from torchstein.model import Model

#: "held out" asks about this model, and about its family too if the model is rejected.
Question = Literal["model", "family", "held out"]


def choose_question(
    model: Model, data: Data, refit: Any, generator: Generator
) -> tuple[Question, list[str]]:
    """The question that ``refit`` asks, or that suits the model's history, and notes on it."""
    recipe, name = model.recipe, type(model).__name__
    if recipe and recipe.parameters != parameter_fingerprint(model):
        recipe = None
    notes = []
    if recipe and recipe.report.get("degenerate"):
        notes.append(f"The fitted model is degenerate: {recipe.report['reason']}.")
    if refit is False:
        return "model", notes
    if refit is not None:
        model.check_joint("refit=")
        if callable(refit):
            notes.append("The level of a test that repeats your own fit is not known.")
        elif not trainable(model):
            raise ValueError(
                f"refit=True needs parameters to fit, and this {name} has none; "
                "pass refit=False, or a function that fits it"
            )
        return "family", notes
    if recipe is None:
        if model.recipe:
            notes.append("The model has changed since it was fitted, so it is tested as given.")
        return "model", notes
    if recipe.tool:
        raise ValueError(
            f"this model was fitted by {recipe.tool}, which does not record its training rows. "
            "Pass refit=True to test its family, if it was fitted to these rows, or refit=False "
            "to test this very model on other rows"
        )
    if not overlaps_training(model, data, generator):
        return "held out", notes
    if recipe.options.get("l1"):
        notes.append(
            "The family allows every interaction that the fit was allowed, not only those that "
            "its lasso kept. To test that graph, fit it with graph= to other rows."
        )
    return "family", notes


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
