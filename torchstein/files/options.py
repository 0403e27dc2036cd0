"""The options of ``ts.read``, as each format's reader gets them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchstein.data.states import State

Column = str | int


@dataclass(frozen=True, kw_only=True)
class Options:
    """``ts.read`` describes each of these."""

    columns: Sequence[Column] | None
    exclude: Sequence[Column]
    groups: Column | None
    counts: Column | None
    weights: Column | None
    covariates: Sequence[Column] | None
    factors: Sequence[Column] | None
    states: Any
    missing: Sequence[State]
    missing_by_column: Mapping[str, Sequence[State]]
    keep: Sequence[State]
    ticks: bool | None
    labels: Any
    long: Sequence[Column] | None
    header: bool | None
    separator: str | None
    encoding: str | None
    variable: str | None
    site_axis: int | None
    reweight: float | None
    gap: bool
    focus: str | None
    symmetrise: str | None
    format: str | None
