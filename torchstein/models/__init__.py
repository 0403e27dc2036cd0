"""Model families, one to a file."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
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
}
#: These need code, or a network's weights, so neither a table nor a model file can give one.
DEFINED_BY_CODE = frozenset({"energymodel", "maskedlm"})


def family_named(name: str) -> "type[Model]":
    """The built-in family with this name, whatever its letter case and hyphens.

    >>> family_named("ising").__name__
    'Ising'
    """
    key = name.strip().lower().replace("-", "").replace("_", "")
    if key not in FAMILIES:
        raise ValueError(f"there is no family {name!r}; the families are {', '.join(FAMILIES)}")
    module, family = FAMILIES[key]
    return getattr(import_module(f"{__name__}.{module}"), family)
