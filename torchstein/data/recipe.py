"""What a model remembers about its fit. It holds no training rows."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """How a model was fitted. Every field can be written as JSON.

    The family and the allowed graph are those of the model that carries the recipe.

    Attributes:
        parameters: The ``parameter_fingerprint`` just after the fit.
        tool: The program that made the fit, where it was not ``ts.fit``.
        options: The options of ``ts.fit`` that repeat the fit, from the model itself.
        rows: The ``row_fingerprint`` of the training rows.
        sketch: Their ``row_sketch``, by which most of them are known again.
        n_rows: The number of training rows.
        report: What the fit found out, such as the penalty that it chose.
        coding: How the tool writes its rows, where that matters; ``imported`` lists the ways.
    """

    parameters: str
    tool: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    rows: str = ""
    n_rows: int = 0
    report: dict[str, Any] = field(default_factory=dict)
    sketch: list[int] = field(default_factory=list, repr=False)
    coding: str = ""
