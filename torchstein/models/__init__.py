"""Model families, one to a file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchstein.data.covariates import Covariates
    from torchstein.data.table import Data
    from torchstein.model import Model

# By name in lower case: the module and the class. A family is imported only when it is asked for.
FAMILIES = {
    "independent": ("pairwise.independent", "Independent"),
    "ising": ("pairwise.ising", "Ising"),
    "potts": ("pairwise.potts", "Potts"),
    "kpairwise": ("pairwise.k_pairwise", "KPairwise"),
    "ordinal": ("pairwise.ordinal", "Ordinal"),
    "rbm": ("rbm.model", "RBM"),
    "latenttrait": ("latent.trait", "LatentTrait"),
    "latentclass": ("latent.classes", "LatentClass"),
    "factorgraph": ("factor_graph.model", "FactorGraph"),
    "bayesiannetwork": ("factor_graph.bayesian", "BayesianNetwork"),
    "energymodel": ("energy.model", "EnergyModel"),
    "ergm": ("ergm", "ERGM"),
    "maskedlm": ("language.masked", "MaskedLM"),
    "causallm": ("language.causal", "CausalLM"),
    "autoregressive": ("language.autoregressive", "Autoregressive"),
}
#: These need code, or a network's weights, so neither a table nor a model file can give one.
DEFINED_BY_CODE = frozenset({"energymodel", "maskedlm", "causallm", "autoregressive"})
#: These are built on another model, so a model file can give one, but a table cannot.
TILTS = {
    "conditional": ("tilt.conditional", "Conditional"),
    "tempered": ("tilt.static", "Tempered"),
    "tied": ("tilt.tied", "Tied"),
    "tilted": ("tilt.static", "Tilted"),
}


def family_named(name: str) -> "type[Model]":
    """The built-in family with this name, whatever its letter case and hyphens.

    >>> family_named("ising").__name__
    'Ising'
    """
    key = name.strip().lower().replace("-", "").replace("_", "")
    if key not in FAMILIES:
        raise ValueError(f"there is no family {name!r}; the families are {', '.join(FAMILIES)}")
    return _imported(key)


def description(model: "Model") -> dict[str, Any]:
    """The family's name and the ``config`` of a model that a file can hold."""
    config, name = model.config(), type(model).__name__
    if name.lower() not in FAMILIES | TILTS or _imported(name.lower()) is not type(model):
        raise ValueError(
            f"{name} is defined by your code, which a model file never holds; "
            "save its state_dict() instead"
        )
    return {"family": name.lower(), "config": config}


def built_from(family: str, config: dict[str, Any]) -> "Model":
    """The model of this ``description``."""
    if family not in (FAMILIES | TILTS).keys() - DEFINED_BY_CODE:
        raise ValueError(f"{family!r} is not a family that a model file can hold")
    return _imported(family).from_config(config)


def driven(base: "Model", data: "Data", lags: int) -> "Model":
    """``base`` with fields that a fit can make depend on the covariates and on earlier rows."""
    return _imported("conditional").linear(base, data, lags)  # type: ignore[attr-defined]


def tied_form(blank: "Model", covariates: "Covariates | None") -> "Model":
    """The family of ``blank`` with one coupling and one field, and covariates of its sites."""
    return _imported("tied").of_family(blank, covariates)  # type: ignore[attr-defined]


def _imported(key: str) -> "type[Model]":
    module, family = (FAMILIES | TILTS)[key]
    return getattr(import_module(f"{__name__}.{module}"), family)
