"""Look-ups and Glauber updates in tables of any order, for chains side by side."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, uint32, uint64
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.lanes import LANES, carry_in, carry_out, categorical, seeded_streams
from torchstein._compiled.threads import in_threads

# The cost of breaking a constraint: beyond any soft term, yet leaving them float64 digits.
_BROKEN = 2.0**30
# Gradients add up in this many parts, whatever the number of threads.
_PARTS = 4


class Layout(NamedTuple):
    """Where tables lie in one flat array. A meeting is a factor with one of its sites.

    Attributes:
        sizes: The number of states of each site.
        offsets: Where each factor's table begins.
        factor_starts: Where each factor's meetings begin, and then their number.
        sites: The site of each meeting.
        strides: How far one step in that site's state moves in the table.
        factors: The factor of each meeting.
        by_site: The meetings, sorted by site.
        site_starts: Where each site's run begins in ``by_site``, and then its length.
    """

    sizes: np.ndarray
    offsets: np.ndarray
    factor_starts: np.ndarray
    sites: np.ndarray
    strides: np.ndarray
    factors: np.ndarray
    by_site: np.ndarray
    site_starts: np.ndarray


def lay_out(sizes: tuple[int, ...], scopes: Sequence[Tensor], strides: Sequence[Tensor]) -> Layout:
    """The layout of row-major tables that lie end to end, from batches of (n, order) arrays."""
    sites, steps = (
        np.concatenate([part.numpy().ravel() for part in parts]) for parts in (scopes, strides)
    )
    orders = np.concatenate([np.full(*part.shape) for part in scopes])
    factor_starts = np.append(0, orders.cumsum())
    lengths = (steps * np.array(sizes)[sites])[factor_starts[:-1]]
    parts = (
        sizes,
        lengths.cumsum() - lengths,
        factor_starts,
        sites,
        steps,
        np.arange(len(orders)).repeat(orders),
        sites.argsort(kind="stable"),
        np.append(0, np.bincount(sites, minlength=len(sizes)).cumsum()),
    )
    return Layout(*(np.asarray(part, uint32) for part in parts))


def checked_codes(codes: Tensor, layout: Layout) -> np.ndarray:
    """A private int16 copy. The loops index memory by code, with no checks of their own."""
    copy = codes.to(torch.int16, copy=True, memory_format=torch.contiguous_format)
    if copy.shape[1:] != layout.sizes.shape:
        raise ValueError(f"codes must have {len(layout.sizes)} columns, not {tuple(copy.shape)}")
    if (copy.numpy().view(np.uint16).max(0, initial=0) >= layout.sizes).any():
        raise ValueError("codes must lie between 0 and their site's last state")
    return copy.numpy()


def sweep(
    codes: Tensor,
    layout: Layout,
    entries: Tensor,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: Tensor | None,
) -> Tensor:
    """Redraw the sites in ``order``, ``repeats`` times over. ``entries`` may hold -inf."""
    loose = np.zeros((0, 0), bool) if free is None else free.expand_as(codes).contiguous().numpy()
    result = checked_codes(codes, layout)
    table = entries.detach().double().nan_to_num(neginf=-_BROKEN).numpy()
    work = 8 * len(codes) * len(order) * repeats * (2 + len(layout.sites) / len(layout.sizes))
    arguments = (result, layout, table, order, repeats, beta, seed, loose)
    in_threads(_sweep, _blocks(codes), work, *arguments)
    return torch.from_numpy(result).to(codes.dtype)


def totals(codes: Tensor, layout: Layout, entries: Tensor) -> Tensor:
    """(m,): the sum of the entries that each row picks."""
    sums = np.zeros(len(codes))
    arguments = (checked_codes(codes, layout), layout, entries.detach().double().numpy(), sums)
    in_threads(_totals, _blocks(codes), 4 * len(codes) * len(layout.offsets), *arguments)
    return torch.from_numpy(sums).to(entries.dtype)


class SiteSums(torch.autograd.Function):
    """(m, len(sites), q): the sum of the entries of each site's factors, for each of its states."""

    @staticmethod
    def forward(ctx: Any, entries: Tensor, codes: Tensor, sites: Tensor, layout: Layout) -> Tensor:
        order = np.arange(len(layout.sizes))[sites.numpy()]
        ctx.arguments, ctx.size = (checked_codes(codes, layout), layout, order), len(entries)
        sums = entries.new_zeros(len(codes), len(sites), int(layout.sizes.max()))
        ctx.work = 4 * sums.numel() * (1 + len(layout.sites) / len(layout.sizes))
        table = entries.detach().double().numpy()
        in_threads(_gather, _blocks(codes), ctx.work, *ctx.arguments, table, sums.numpy())
        return sums

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        parts = np.zeros((_PARTS, ctx.size))
        in_threads(_scatter, _PARTS, ctx.work, *ctx.arguments, upstream.contiguous().numpy(), parts)
        return torch.from_numpy(parts.sum(0)).to(upstream.dtype), None, None, None


def _blocks(codes: Tensor) -> int:
    return -(-len(codes) // LANES)


@compiled
def _locate(
    block: np.ndarray, layout: Layout, factor: int, skipped: int, n_lanes: int, index: np.ndarray
) -> None:
    """Each lane's entry in the factor's table, with the site of one meeting in its first state."""
    offset = layout.offsets[factor]
    for lane in range(n_lanes):
        index[lane] = offset
    for meeting in range(layout.factor_starts[factor], layout.factor_starts[factor + 1]):
        if meeting != skipped:
            site, stride = layout.sites[meeting], layout.strides[meeting]
            for lane in range(n_lanes):
                index[lane] = uint32(index[lane] + uint32(stride * uint32(block[site, lane])))


@compiled
def _site_sums(
    block: np.ndarray,
    layout: Layout,
    table: np.ndarray,
    site: int,
    n_lanes: int,
    index: np.ndarray,
    sums: np.ndarray,
) -> None:
    sums[: layout.sizes[site]].fill(0)
    for meeting in layout.by_site[layout.site_starts[site] : layout.site_starts[site + 1]]:
        _locate(block, layout, layout.factors[meeting], meeting, n_lanes, index)
        for state in range(layout.sizes[site]):
            shift = uint64(state * layout.strides[meeting])
            for lane in range(n_lanes):
                sums[state, lane] += table[index[lane] + shift]


@compiled
def _sweep(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    layout: Layout,
    table: np.ndarray,
    order: np.ndarray,
    repeats: int,
    beta: np.ndarray,
    seed: int,
    free: np.ndarray,
) -> None:
    block = np.empty((codes.shape[1], min(LANES, len(codes))), np.int16)
    sums, top = np.empty((layout.sizes.max(), LANES)), np.empty(LANES)
    logits, scratch = np.zeros(sums.shape, float32), np.empty(LANES, float32)
    index = np.empty(LANES, uint32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes = min(LANES, len(codes) - first_row)
        streams, coldness = seeded_streams(seed, first_row), beta[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for _ in range(repeats):
            for site in order:
                _site_sums(block, layout, table, site, n_lanes, index, sums)
                top.fill(-np.inf)
                for state in range(layout.sizes[site]):
                    for lane in range(n_lanes):
                        value, best = sums[state, lane], top[lane]
                        top[lane] = value if value > best else best
                for state in range(layout.sizes[site]):
                    for lane in range(n_lanes):
                        gap = sums[state, lane] - top[lane]
                        logit = gap * coldness[lane]
                        logits[state, lane] = logit if gap > -_BROKEN / 2 else -np.inf
                categorical(logits[: layout.sizes[site]], streams, n_lanes, scratch, block[site])
                for lane in range(n_lanes if len(free) else 0):
                    if not free[first_row + lane, site]:
                        block[site, lane] = codes[first_row + lane, site]
        carry_out(block, first_row, n_lanes, codes)


@compiled
def _totals(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    layout: Layout,
    table: np.ndarray,
    totals: np.ndarray,
) -> None:
    block = np.empty((codes.shape[1], min(LANES, len(codes))), np.int16)
    index = np.empty(LANES, uint32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes, sums = min(LANES, len(codes) - first_row), totals[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for factor in range(len(layout.offsets)):
            _locate(block, layout, factor, -1, n_lanes, index)
            for lane in range(n_lanes):
                sums[lane] += table[index[lane]]


@compiled
def _gather(
    first_block: int,
    last_block: int,
    codes: np.ndarray,
    layout: Layout,
    sites: np.ndarray,
    table: np.ndarray,
    result: np.ndarray,
) -> None:
    block = np.empty((codes.shape[1], min(LANES, len(codes))), np.int16)
    sums, index = np.empty((result.shape[2], LANES)), np.empty(LANES, uint32)
    for first_row in range(first_block * LANES, last_block * LANES, LANES):
        n_lanes, rows = min(LANES, len(codes) - first_row), result[first_row:]
        carry_in(codes, first_row, n_lanes, block)
        for slot, site in enumerate(sites):
            _site_sums(block, layout, table, site, n_lanes, index, sums)
            for state in range(layout.sizes[site]):
                for lane in range(n_lanes):
                    rows[lane, slot, state] = sums[state, lane]


@compiled
def _scatter(
    first_part: int,
    last_part: int,
    codes: np.ndarray,
    layout: Layout,
    sites: np.ndarray,
    upstream: np.ndarray,
    parts: np.ndarray,
) -> None:
    block = np.empty((codes.shape[1], min(LANES, len(codes))), np.int16)
    index = np.empty(LANES, uint32)
    for part in range(first_part, last_part):
        table = parts[part]
        for first_row in range(part * LANES, len(codes), _PARTS * LANES):
            n_lanes, rows = min(LANES, len(codes) - first_row), upstream[first_row:]
            carry_in(codes, first_row, n_lanes, block)
            for slot, site in enumerate(sites):
                run = layout.by_site[layout.site_starts[site] : layout.site_starts[site + 1]]
                for meeting in run:
                    _locate(block, layout, layout.factors[meeting], meeting, n_lanes, index)
                    stride = layout.strides[meeting]
                    for lane in range(n_lanes):
                        for state in range(layout.sizes[site]):
                            table[index[lane] + uint64(state * stride)] += rows[lane, slot, state]
