"""Modes that the data lacks or overweights, from one far move of a random few rows.

A row and its image under a reversible move are exchangeable. So a row is as likely to leave any
set as to enter it, and the counts of the two are a fair coin's (McNemar, 1947).
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Generator, Tensor

from torchstein._support.limits import rows_per_piece
from torchstein._support.progress import progress
from torchstein.model import Model
from torchstein.results.types import LEVEL, Finding
from torchstein.sampling.memory import Modes
from torchstein.sampling.mixing import indicators
from torchstein.sampling.moves import Repeated
from torchstein.sampling.survey import FAR_WORK, N_CHAINS, Survey

#: The share of the level that crossings may use, on top of the bootstrap's.
LEVEL_SHARE = 0.01
FEWEST_ROWS, MOST_ROWS = 256, 4096
#: Pairs are watched too among at most this many indicators.
MOST_PAIRED = 256
MOST_FINDINGS, SHOWN_SITES = 6, 24


def affordable_rows(model: Model, survey: Survey) -> int:
    """How many rows of one test make the far move."""
    affordable = int(N_CHAINS * FAR_WORK / (2 * survey.sweeps * model.sweep_work()))
    return min(MOST_ROWS, max(FEWEST_ROWS, affordable))


class Crossings:
    """A random few of some independent rows, and where the far move takes them."""

    def __init__(self, model: Model, survey: Survey, codes: Tensor, generator: Generator) -> None:
        assert survey.far
        self.model, self.modes = model.typical(), survey.modes
        most = affordable_rows(model, survey)
        order = torch.randperm(len(codes), generator=generator, device=codes.device)
        self.before = codes[order[:most]]
        # Where rows are few, each gets a second chance to cross.
        move = Repeated(survey.far, 2 if 2 * len(codes) <= most else 1)
        pieces = order[:most].split(min(1024, rows_per_piece(model.n_sites * model.n_states)))
        self.after = torch.cat(
            [move(model.at(rows), codes[rows], generator) for rows in progress(pieces, "crossing")]
        )

    def pvalue(self) -> float:
        """The least p-value of ``findings``."""
        return min([1.0, *(finding.pvalue for finding in self.findings(self.after))])

    def findings(self, reference: Tensor) -> list[Finding]:
        """The modes that are wrong, or else the worst site or pair. ``reference`` gives means."""
        found = self._of_modes(self.modes, reference) if self.modes else []
        return found or self._of_sites(reference)

    def _of_modes(self, modes: Modes, reference: Tensor) -> list[Finding]:
        size = len(modes.examples)
        before, after, own = (modes.of(self.model, x) for x in (self.before, self.after, reference))
        left, entered = (ends[before != after].bincount(minlength=size) for ends in (before, after))
        pvalues, scores = _coin_tests(left, entered)
        found = []
        for mode in pvalues.argsort(kind="stable")[: min(MOST_FINDINGS, (pvalues <= LEVEL).sum())]:
            codes = modes.examples[mode].tolist()
            row = tuple(states[code] for states, code in zip(self.model.states, codes, strict=True))
            shown = " ".join(map(str, row[:SHOWN_SITES])) + " …" * (len(row) > SHOWN_SITES)
            seen, mean = (float((labels == mode).double().mean()) for labels in (before, own))
            description = f"share of rows like {shown}"
            found.append(
                _finding("mode", pvalues[mode], scores[mode], description, seen, mean, row)
            )
        return found

    def _of_sites(self, reference: Tensor) -> list[Finding]:
        model, d = self.model, self.model.n_sites
        before, after = (indicators(x, model.n_states).float() for x in (self.before, self.after))
        size = before.shape[1]
        terms = torch.arange(size, device=before.device).expand(2, -1)
        counts = [x.sum(0) for x in (before, after, before * after)]
        pvalues, scores = _coin_tests(counts[0] - counts[2], counts[1] - counts[2], 4)
        if pvalues.min() > LEVEL and 1 < size <= MOST_PAIRED:
            terms = torch.triu_indices(size, size, 1, device=before.device)
            counts = [(x.T @ x)[terms[0], terms[1]] for x in (before, after, before * after)]
            pvalues, scores = _coin_tests(counts[0] - counts[2], counts[1] - counts[2], 4)
        if pvalues[worst := pvalues.argmin()] > LEVEL:
            return []
        members = sorted(set(terms[:, worst].tolist()), key=lambda member: member % d)
        states = tuple(model.states[k % d][k // d if model.n_states > 2 else 1] for k in members)
        seen, mean = (
            float(indicators(x, model.n_states)[:, members].all(1).double().mean())
            for x in (self.before, reference)
        )
        kind, what = (
            ("site", "frequency of state")
            if len(members) == 1
            else ("pair", "joint frequency of states")
        )
        description = f"{what} {', '.join(map(str, states))}"
        finding = _finding(kind, pvalues[worst], scores[worst], description, seen, mean)
        sites = tuple(member % d for member in members)
        return [replace(finding, sites=sites, states=states if model.n_states > 2 else ())]


def _coin_tests(left: Tensor, entered: Tensor, parts: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Two-sided p-values that allow for their number, for one of ``parts`` of the share; scores."""
    from scipy.special import bdtr

    out, into = (counts.long().cpu().numpy() for counts in (left, entered))
    tails = 2 * bdtr(np.minimum(out, into), out + into, 0.5)
    return tails * len(tails) * parts / LEVEL_SHARE, (out - into) / np.sqrt(
        np.maximum(out + into, 1)
    )


def _finding(
    kind: str,
    p: float,
    score: float,
    description: str,
    observed: float,
    expected: float,
    example: tuple[Any, ...] = (),
) -> Finding:
    direction = 1 if score > 0 else -1
    return Finding(
        kind,
        (),
        (),
        float(p),
        direction,
        float(score),
        description,
        observed,
        expected,
        example=example,
    )
