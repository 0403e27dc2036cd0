"""Whether ``ts.sample``, left alone, reproduces exact marginals.

python -m experiments.sampling_accuracy [--rows N] [--tempering] [UAI files ...]

Each UAI model is checked against the .MAR file beside it. With no files, a lattice is checked
against the tree decomposition of dwave-samplers. The p-value is that of the worst marginal,
adjusted for their number.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.stats import binom

import torchstein as ts
from torchstein._support.randomness import make_generator
from torchstein.sampling.entry import Sampler


def report(label, model, events, chances, options):
    n_rows = options.rows
    sampler = Sampler(model, make_generator(0, "sample"), tempering=options.tempering)
    try:
        counts = events(sampler.draw(n_rows).numpy()).sum(0)
    except ts.MixingError as error:
        print(f"| {label} | {n_rows:,} | {error} | | |", flush=True)
        return
    if sampler.lag is None:
        route = "exact"
    else:
        route = "plain" if sampler.ladder is None else f"{len(sampler.ladder)} temperatures"
        route += f", lag {sampler.lag:,}"
    tails = np.minimum(binom.cdf(counts, n_rows, chances), binom.sf(counts - 1, n_rows, chances))
    error, pvalue = abs(counts / n_rows - chances).max(), min(1, 2 * len(tails) * tails.min())
    print(f"| {label} | {n_rows:,} | {route} | {error:.4f} | {pvalue:.2g} |", flush=True)


def lattice(coupling, options):
    """The chance that each edge's spins agree. A global flip makes the sites' own trivial."""
    from dwave.samplers import TreeDecompositionSampler

    model = ts.Ising.lattice((10, 10), coupling=coupling)
    couplings = dict.fromkeys(map(tuple, model.edges.tolist()), -coupling)
    exact = TreeDecompositionSampler().sample_ising(
        {}, couplings, beta=1, marginals=True, elimination_order=range(100)
    )
    tables = exact.info["interaction_marginals"]
    first, second = np.array(list(tables)).T
    chances = np.array([table[1, 1] + table[-1, -1] for table in tables.values()])
    label = f"periodic 10×10 lattice, coupling {coupling}"
    report(label, model, lambda codes: codes[:, first] == codes[:, second], chances, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="binary UAI models")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--tempering", action="store_true", default=None, help="always temper")
    arguments = parser.parse_args()
    print("| Model | Rows | Route | Largest error | p-value |\n|---|---|---|---|---|")
    if not arguments.files:
        lattice(0.3, arguments)
    for path in arguments.files:
        chances = np.array(Path(f"{path}.MAR").read_text().split()[4::3], dtype=float)
        report(path.stem, ts.load(path), lambda codes: codes == 1, chances, arguments)


if __name__ == "__main__":
    main()
