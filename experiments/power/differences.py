"""difference_test beside the two-sample peers: python -m experiments.power.differences

Every test gets the problem's rows, and four times as many rows of its model. The peers also know
the model: the classifier sees its energy, and the MMD takes its null distribution from it.
"""

import argparse
import zlib
from collections.abc import Callable

import numpy as np
from torch import Generator

import torchstein as ts
from experiments.power import peers
from experiments.power.__main__ import CAP, cell, interval
from experiments.power.problems import COMMON, instance
from experiments.power.search import Problem, is_behind, rows_needed, trials

OUR_TRIALS, PEER_TRIALS, MOST_ROWS = 30, 15, 3200


def ours(problem: Problem) -> Callable[[int], np.ndarray]:
    """A function from a number of rows to whether fresh samples are told apart."""
    case = instance(problem, 0)
    generator = Generator().manual_seed(zlib.crc32(f"{problem.__name__} difference".encode()))

    def rejects(n_rows: int) -> np.ndarray:
        others = peers.reference(case).some(peers.MULTIPLE * n_rows, generator)
        samples = [case.model.decode(rows) for rows in (case.draw(n_rows, generator), others)]
        result = ts.difference_test(samples, n_resamples=peers.N_DRAWS, rng=generator)
        return np.array([result.pvalue <= 0.05])

    return rejects


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--effort", type=int, default=1, help="multiplies the trials")
    parser.add_argument("--every", type=int, default=2, help="the stride through the problems")
    options, ratios = parser.parse_args(), []
    print("| Problem | torchstein | Better peer | Its rows | Ratio |\n|---|--:|---|--:|--:|")
    for problem in COMMON[:: options.every]:
        own = rows_needed(ours(problem), options.effort * OUR_TRIALS, 300, MOST_ROWS)
        start = int(min(own.rows, MOST_ROWS))
        best = most = min(CAP * start, MOST_ROWS)
        name, theirs, widths = "neither", f"> {most:,}", [np.log(own.high / own.low) / 2, 0]
        for peer in ("MMD", "classifier"):
            if not is_behind(rejects := trials(problem, peer, 1), best):
                found = rows_needed(rejects, options.effort * PEER_TRIALS, min(start, best), most)
                if found.rows < best:
                    best, name, theirs = int(found.rows), peer, cell(found)
                    widths[1] = np.log(found.high / found.low) / 2
        ratios.append((np.log(best / start), np.hypot(*widths)))
        cells = [f"`{problem.__name__}`", cell(own), name, theirs, interval(*ratios[-1])]
        print("|", " | ".join(cells), "|", flush=True)
    logs, spreads = np.array(ratios).T
    mean = interval(logs.mean(), np.linalg.norm(spreads) / len(logs))
    print(f"| geometric mean | | | | **{mean}** |")


if __name__ == "__main__":
    main()
