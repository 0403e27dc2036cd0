"""Does refine find planted terms and nothing else, and what does it gain on nltcs?

python -m experiments.refining [--trials N] [--data FOLDER] [--only NAME ...]
"""

import argparse
import time
from pathlib import Path

import torchstein as ts
from experiments.gallery.common import ROOT
from experiments.gallery.sources import data_file
from experiments.sizes import base, draw, planted

#: As products of spins, their coefficients are 0.2, −0.2 and 0.2.
TERMS = {(0, 2, 7): 1.6, (3, 4, 8): -1.6, (1, 5, 6, 9): 3.2}


def found(terms: dict[tuple[int, ...], float], seed: int, *, fitted: bool = True) -> set:
    """The terms that refine adds, from 5,000 rows of 10 sites."""
    rows, marks = draw(planted(base(10), terms), 5000, seed)
    model = ts.fit(ts.Ising, rows) if fitted else base(10)
    return set(ts.refine(model, rows, rng=seed, **marks).terms.sites)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--only", nargs="+", default=["planted", "nltcs"])
    options = parser.parse_args()
    for fitted in (True, False) if "planted" in options.only else ():
        seeds = range(options.trials)
        exact = sum(found(TERMS, seed, fitted=fitted) == set(TERMS) for seed in seeds)
        clean = sum(not found({}, seed, fitted=fitted) for seed in seeds)
        print(f"{fitted=}: exact in {exact}, and nothing in {clean} of {len(seeds)}")
    if "nltcs" in options.only:
        paths = (data_file(options.data, f"nltcs/nltcs.{part}.data") for part in ("train", "test"))
        train, test = map(ts.read, paths)
        model, start = ts.fit(ts.Ising, train), time.process_time()
        refined = ts.refine(model, train, rng=0)
        print(f"{time.process_time() - start:.0f} s of CPU;", refined.recipe.report)
        print("Terms by order:", refined.terms.sites.map(len).value_counts().to_dict())
        print([round(ts.log_likelihood(one, test).value, 4) for one in (model, refined)])


if __name__ == "__main__":
    main()
