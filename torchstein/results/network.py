"""The model's network, with the findings drawn on it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from torchstein.results.plots import INK, LESS, MORE, shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from torchstein.results.types import Finding, Network

#: Beyond this many sites, only those with findings and some evenly spaced others are named.
_MOST_NAMES = 64
#: Up to this many, there is room for larger names that are level.
_FEW = 12
_MOST_FINDINGS, _WIDEST = 12, 8


def draw(
    axes: "Axes", network: "Network", findings: Sequence["Finding"], names: Sequence[str]
) -> None:
    """Sites on a ring in the order of the columns, so that every name can be read."""
    from matplotlib.lines import Line2D

    d = len(names)
    angles = np.pi / 2 - 2 * np.pi * (np.arange(d) + 0.5) / d
    places = np.stack([np.cos(angles), np.sin(angles)], 1)
    weights = network.strengths / max(network.strengths.max(initial=0), 1e-30)
    for edge, weight, sign in zip(network.edges, weights, network.signs, strict=True):
        style = {"linewidth": 0.3 + 3 * weight, "linestyle": ":" if sign < 0 else "-"}
        axes.plot(*_chord(*places[edge]).T, color="#7d8791", alpha=0.2 + 0.6 * weight, **style)
    axes.scatter(
        places[:, 0], places[:, 1], s=np.clip(2000 / d, 1, 70), c=INK, zorder=4, rasterized=d > 1000
    )
    placed = [(k, f) for k, f in enumerate(findings, 1) if 0 < len(f.sites) <= _WIDEST][
        :_MOST_FINDINGS
    ]
    taken: list[np.ndarray] = []
    for rank, finding in placed:
        _finding(axes, places[list(finding.sites)], rank, finding.direction, taken)
    marked = [site for _, finding in placed for site in finding.sites]
    named: list[int] = []
    for site in [*marked, *range(0, d, 1 if d <= _MOST_NAMES else d // 16)]:
        if all(min(abs(site - other), d - abs(site - other)) > d / 140 for other in named):
            named.append(site)
            _name(axes, places[site], shortened(names[site]), bold=site in marked, few=d <= _FEW)
    keys: dict[str, dict[str, Any]] = {"the model's couplings": {"color": "#7d8791"}}
    if (network.signs < 0).any():
        keys["negative ones"] = {"color": "#7d8791", "linestyle": ":"}
    if placed:
        keys |= {"more in the data": {"color": MORE}, "less in the data": {"color": LESS}}
    handles = [Line2D([], [], linewidth=2, label=label, **style) for label, style in keys.items()]
    axes.figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    axes.set(xlim=(-1.08, 1.08), ylim=(-1.08, 1.08), aspect="equal")
    axes.set_axis_off()


def _chord(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """A curve that bends towards the centre, the more the further apart its ends are."""
    middle = (start + end) / 2 * max(0.1, 0.8 - np.linalg.norm(start - end) / 2)
    t = np.linspace(0, 1, 25)[:, None]
    return (1 - t) ** 2 * start + 2 * t * (1 - t) * middle + t**2 * end


def _finding(
    axes: "Axes", ends: np.ndarray, rank: int, direction: int, taken: list[np.ndarray]
) -> None:
    """A ring round a site, a chord between a pair, or spokes to more sites, with its number."""
    colour = MORE if direction > 0 else LESS
    if len(ends) == 2:
        chord = _chord(*ends)
        spots = chord[[12, 9, 15, 6, 18, 4, 20]]
    else:
        spots = ends.mean(0) * np.array([0.85, 0.72, 0.6, 0.48, 0.36])[:, None] + 1e-3
        spots = np.concatenate([spots, spots + 0.12, spots - 0.12])
    room = [min((np.linalg.norm(spot - other) for other in taken), default=1) for spot in spots]
    taken.append(spot := spots[np.array(room).clip(max=0.11).argmax()])
    for line in [chord] if len(ends) == 2 else [np.stack([end, spot]) for end in ends]:
        axes.plot(*line.T, color=colour, linewidth=2 if len(ends) == 2 else 1.4, zorder=3)
    box = {"boxstyle": "circle,pad=0.25", "facecolor": colour, "edgecolor": "white"}
    axes.text(
        spot[0],
        spot[1],
        str(rank),
        color="white",
        ha="center",
        va="center",
        size=8,
        bbox=box,
        zorder=5,
    )


def _name(axes: "Axes", place: np.ndarray, name: str, *, bold: bool, few: bool) -> None:
    right = place[0] >= 0
    axes.text(
        1.05 * place[0],
        1.05 * place[1],
        name,
        rotation=0 if few else np.degrees(np.arctan2(*(place if right else -place)[::-1])),
        rotation_mode="anchor",
        ha="left" if right else "right",
        va="center",
        size=12 if few else 9,
        weight="bold" if bold else "normal",
        parse_math=False,
    )
