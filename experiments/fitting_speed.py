"""Time fits beside other tools, with equal threads, and show the loss that each one reaches.

    python -m experiments.fitting_speed [--threads N] [--large]

adabmDCA is left out unless it is installed. ``--large`` adds the data in ../shared/data.
"""

import argparse
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from threadpoolctl import threadpool_limits
from torch import Tensor

import torchstein as ts
from torchstein.fitting.losses import row_losses

SHARED = Path(__file__).parents[2] / "shared" / "data"
Fitter = Callable[[ts.Data], ts.Model]


def objective(model: ts.Model, data: ts.Data) -> float:
    """The loss per row with the default ridges, which every tool is asked to minimise."""
    model = model.double().requires_grad_(False)
    total = sum(row_losses(model, piece).sum() for piece in data.codes.split(2000))
    ridges = 0.5 * model.weights.square().sum() + 0.01 * model.fields.square().sum()
    return float(total + ridges) / len(data)


def plain_torch(data: ts.Data) -> ts.Model:
    """What one would write by hand: automatic gradients and torch's L-BFGS."""
    spins, d = 2 * data.codes.float() - 1, data.n_sites
    upper, fields = torch.zeros(d, d, requires_grad=True), torch.zeros(d, requires_grad=True)
    # It stops once a step gains no more than float32 can resolve in the loss.
    search = torch.optim.LBFGS(
        [upper, fields], max_iter=500, tolerance_change=d * 1e-7, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        search.zero_grad()
        half = upper.triu(1)
        loss = torch.nn.functional.softplus(-2 * spins * (spins @ (half + half.T) + fields)).sum()
        loss = (loss + 0.5 * half.square().sum() + 0.01 * fields.square().sum()) / len(spins)
        loss.backward()
        return loss

    search.step(closure)
    half = upper.detach().triu(1)
    return ts.Ising(half + half.T, fields)


def nodewise(data: ts.Data) -> ts.Model:
    """One logistic regression for each site, averaged, which is also what pseudolm does."""
    spins, d = 2 * data.codes.float().numpy() - 1, data.n_sites
    couplings, fields = np.zeros((d, d)), np.zeros(d)
    for site in range(d):
        others = np.arange(d) != site
        fitted = LogisticRegression(C=8, max_iter=200).fit(spins[:, others], spins[:, site])
        couplings[site, others], fields[site] = fitted.coef_[0] / 2, fitted.intercept_[0] / 2
    return ts.Ising((couplings + couplings.T) / 2, fields)


def adabmdca(data: ts.Data) -> ts.Model:
    """Its plmDCA. A spin coupling is four entries of a table there, and a field two."""
    from adabmDCA.plm import fit_plm

    d, q = data.n_sites, len(data.states[0])
    pair, single = (0.5 / 4, 0.01 / 2) if q == 2 else (0.5, 0.01)
    found = fit_plm(
        data.codes,
        torch.ones(len(data)),
        q,
        lambda_single=single,
        lambda_pair_factor=pair / (d - 1),
    ).params
    tables, fields = found["coupling_matrix"].permute(0, 2, 1, 3), found["bias"]
    if q > 2:
        return ts.Potts(tables, fields)
    spin = torch.tensor([-0.5, 0.5])
    couplings = tables @ spin @ spin
    return ts.Ising((couplings + couplings.T) / 2, (fields + tables.mean(3).sum(1)) @ spin)


def race(title: str, data: ts.Data, fitters: dict[str, Fitter], repeats: int) -> None:
    """One row of the table for each tool. The first is the yardstick."""
    ours = None
    for name, fitter in fitters.items():
        if name == "adabmDCA" and not find_spec(name):
            continue
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            model = fitter(data)
            times.append(time.perf_counter() - start)
        ours = ours or min(times)
        figures = f"{min(times):.3g} | {min(times) / ours:.1f} | {objective(model, data):.5f}"
        print(f"| {title} | {name} | {figures} |", flush=True)


def dense_rows(strength: float, field: float) -> ts.Data:
    noise = torch.randn(100, 100, generator=torch.Generator().manual_seed(0))
    upper = (strength * noise / 10).triu(1)
    truth = ts.Ising(upper + upper.T, torch.full((100,), field))
    return ts.as_data(ts.sample(truth, 10_000, rng=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--repeats", type=int, default=3, help="runs, of which the fastest counts")
    parser.add_argument("--large", action="store_true", help="add a protein family and a retina")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    threadpool_limits(options.threads)
    print(f"Threads: {options.threads}\n")
    print("| Problem | Tool | Seconds | Times ours | Loss per row |\n|---|---|---|---|---|")
    spins = {"torchstein": lambda data: ts.fit(ts.Ising, data), "torch L-BFGS": plain_torch}
    every = spins | {"scikit-learn, site by site": nodewise, "adabmDCA": adabmdca}
    race("Ising, 100 sites, 10,000 rows", dense_rows(0.5, 0.0), every, options.repeats)
    race("the same, with fields of -1", dense_rows(0.5, -1.0), every, options.repeats)
    if options.large:
        alignment = ts.read(SHARED / "pf00014/PF00014_mgap6.fasta.gz")
        protein = ts.as_data(alignment.codes, states=len(alignment.states[0]))
        potts = {"torchstein": lambda data: ts.fit(ts.Potts, data), "adabmDCA": adabmdca}
        race("Potts, PF00014, 13,600 rows", protein, potts, 1)
        retina = ts.read(SHARED / "retina/bint_fishmovie32_100.mat", site_axis=1)
        race("Ising, retina, 283,041 rows", retina, spins, 1)


if __name__ == "__main__":
    main()
