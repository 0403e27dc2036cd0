"""How close log Z comes to known values, by the default route and by annealing.

python -m experiments.likelihood [--only NAME] [MODEL.uai ...]

A UAI model needs its log10 Z beside it, in MODEL.uai.PR.
"""

import argparse
import math
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.nn.functional import softplus

import torchstein as ts
from torchstein._support.randomness import make_generator
from torchstein.likelihood.brackets import bracket
from torchstein.likelihood.entry import TOLERANCE
from torchstein.sampling.annealing import blank_row


def opaque(rbm: ts.RBM) -> ts.EnergyModel:
    weights, visible, hidden = (value.detach() for value in rbm.parameters())

    def energy(x: torch.Tensor) -> torch.Tensor:
        return -x @ visible - softplus(x @ weights + hidden).sum(1)

    return ts.EnergyModel(energy, rbm.n_sites, states=(0, 1))


def machines() -> Iterator[tuple[str, ts.RBM]]:
    generator = torch.Generator().manual_seed(0)
    for scale in (0.1, 0.3):
        shapes = (784, 20), (784,), (20,)
        drawn = (scale * torch.randn(shape, generator=generator) for shape in shapes)
        yield f"RBM 784×20, random at {scale}", ts.RBM(*drawn)
    from sklearn.datasets import load_digits

    small = torch.tensor(load_digits().images, dtype=torch.float32)[:, None]
    images = torch.nn.functional.interpolate(small, 28, mode="bilinear").flatten(1) > 7
    data = ts.as_data(images.int(), states=(0, 1))
    yield "RBM 784×20, fitted to digits", ts.fit(ts.RBM, data, n_hidden=20, method="pcd", rng=0)


def problems(paths: list[Path]) -> Iterator[tuple[str, ts.Model, float | None, bool]]:
    """A name, a model, its log Z, and whether to anneal though an exact route exists."""
    known = [("10×10 lattice", ts.Ising.lattice((10, 10), 0.3), 79.060017)]
    for path in paths:
        log_z = float(Path(f"{path}.PR").read_text().split()[-1]) * math.log(10)
        known.append((path.stem, ts.load(path), log_z))
    for name, model, log_z in known:
        yield name, model, log_z, False
        yield f"{name}, annealed", model, log_z, True
    for name, rbm in machines():
        log_z = rbm.log_z()
        yield f"{name}, annealed", rbm, log_z, True
        yield f"{name}, as an `EnergyModel`", opaque(rbm), log_z, False


@torch.no_grad()
def measure(model: ts.Model, annealed: bool) -> tuple[float, float, float]:
    """log Z, and its bounds."""
    generator = make_generator(0, "likelihood")
    if annealed:
        options = {"tolerance": TOLERANCE, "max_sweeps": None}
        found = bracket(model, blank_row(model), torch.ones(1).double(), generator, **options)
        return float(found.values), found.low, found.high
    result = ts.log_likelihood(model, model.decode(model.initial_codes(50, generator)), rng=0)
    total = result.log_z + result.value
    return result.log_z, total - result.high, total - result.low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--only", default="", help="a part of the names to run")
    arguments = parser.parse_args()
    print(
        "| Model | log Z | Error | Bracket about the truth | CPU seconds |\n|---|--:|--:|--:|--:|"
    )
    for name, model, truth, annealed in problems(arguments.paths):
        if arguments.only in name:
            start = time.process_time()
            value, low, high = measure(model, annealed)
            bounds = f"{low - truth:+.3f}, {high - truth:+.3f}" if low < high else "exact"
            seconds = time.process_time() - start
            print(
                f"| {name} | {truth:.3f} | {value - truth:+.4f} | {bounds} | {seconds:.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
