"""Public calls crossed with the ways in which users vary, each against its plain neighbour.

    python -m experiments.wide [--only PATTERN] [--seed N] [--times 1 10] [--jobs N]

Sizes and graphs are drawn at random, so that nothing can be tuned to them. The pattern is matched
against "call | family | variation". Times are those of one core, and memory is how far a call
raises the peak, as Linux counts it. The table is sorted by the slow-down at the largest size.
"""

import argparse
import contextlib
import ctypes
import io
import itertools
import multiprocessing
import re
import secrets
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import torchstein as ts
from experiments.speed import FAMILIES, Work, shown
from experiments.variations import FORMS, VARIATIONS, Thin
from torchstein.cli.commands import app
from torchstein.files.writing import write_rows


def sparse_ising(n_sites: int) -> ts.Ising:
    pairs = torch.combinations(torch.arange(n_sites))
    edges = pairs[torch.randperm(len(pairs))[: 2 * n_sites]]
    return ts.Ising(0.2 * torch.randn(len(edges)), torch.zeros(n_sites), edges=edges)


def monitor(model: ts.Model, **rows: Any) -> object:
    watcher = ts.Monitor(model, rng=0)
    for start in range(0, len(rows["data"]), 256):
        batch = {name: values[start : start + 256] for name, values in rows.items()}
        watcher.update(batch.pop("data"), **batch)
    return watcher.compute()


def difference(model: ts.Model, data: Any, **marks: Any) -> object:
    return ts.difference_test(data, by=torch.arange(len(data)) >= len(data) // 2, **marks, rng=0)


MODELS = FAMILIES | {"sparse Ising": sparse_ising}
CALLS: dict[str, Callable[..., object]] = {
    "gof_test": lambda model, **rows: ts.gof_test(model, **rows, refit=False, rng=0),
    "fit": lambda model, **rows: ts.fit(model, **rows, rng=0),
    "family test": lambda model, **rows: ts.gof_test(model, **rows, refit=True, rng=0),
    "compare": lambda model, **rows: ts.compare({"a": model, "b": model}, **rows, rng=0),
    "log_likelihood": lambda model, **rows: ts.log_likelihood(model, **rows, rng=0),
    "sample": lambda model, data, **z: ts.sample(model, len(data), **z, rng=0),
    "Monitor": monitor,
    "difference_test": difference,
}
#: In a running process, on files. ``experiments.speed commands`` times the start of one.
COMMANDS = {
    "gof_test": "test @rows.csv --model @a --json",
    "compare": "compare @rows.csv --model @a --model @b",
    "log_likelihood": "likelihood @rows.csv --model @a",
    "sample": "sample @a -n {n_rows} -o @drawn.csv",
}


#: These take from several seconds to minutes each, so they run only where ``--only`` asks.
LONG = (
    r"family test \| (RBM|EnergyModel)|fit \| EnergyModel"
    r"|log_likelihood \| (RBM|KPairwise|EnergyModel) \| (Conditional|Tempered|with)"
)


def applies(call: str, family: str, variation: str) -> bool:
    """Whether the case exists, and is the same job as its plain neighbour."""
    if variation == "command line":
        return call in COMMANDS and family != "EnergyModel"
    if variation == "subclass" and family not in ("Ising", "Potts"):
        return False  # Only the number of states could matter to it.
    if variation in ("NumPy array", "sparse matrix"):
        return "Ising" in family and call not in ("fit", "family test", "difference_test")
    if call == "difference_test":
        return variation not in (*FORMS, "3 covariates")
    if call in ("fit", "family test"):
        return variation not in FORMS or variation == "float64"
    return call != "sample" or variation in FORMS


class Cost(NamedTuple):
    seconds: float
    megabytes: float
    slow_down: float = 1.0


def measured(work: Work) -> Cost:
    """Short calls are repeated, and the quickest counts."""

    def memory(name: str) -> float:
        return int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0]) / 1024

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, times = memory("VmRSS"), [0.0]
    while sum(times) < 0.1 and len(times) <= 3:
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return Cost(min(times[1:]), memory("VmHWM") - before)


def command(line: str, model: ts.Model, rows: torch.Tensor, folder: str) -> Work:
    for name in "ab":
        ts.save(model, f"{folder}/{name}")
    write_rows(f"{folder}/rows.csv", model.encode(rows))
    words = [word.replace("@", f"{folder}/") for word in line.format(n_rows=len(rows)).split()]
    return partial(app, [*words, "--seed", "0"], standalone_mode=False)


def costs(call: str, family: str, variations: list[str], seed: int, times: int) -> dict[str, Cost]:
    """Of the plain call and its variations. A subclass is set against the time in its logits."""
    torch.manual_seed(seed)
    n_sites, n_rows = size(seed, times)
    model = MODELS[family](n_sites)
    rows = ts.sample(model, n_rows, rng=seed)
    if call != "family test":
        CALLS[call](model, data=rows[:200])  # This loads the compiled loops.
    found = {"plain": measured(partial(CALLS[call], model, data=rows))}
    for variation in variations:
        yardstick = found["plain"].seconds
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            if variation == "command line":
                cost = measured(command(COMMANDS[call], model, rows, folder))
            else:
                other, given = VARIATIONS[variation](model, rows)
                start, cost = time.process_time(), measured(partial(CALLS[call], other, **given))
                if isinstance(other, Thin):
                    yardstick = cost.seconds * sum(other.times) / (time.process_time() - start)
        found[variation] = cost._replace(slow_down=cost.seconds / yardstick)
        print(call, family, variation, shown(cost.seconds), sep=" | ", file=sys.stderr)
    return found


def size(seed: int, times: int) -> tuple[int, int]:
    chance = torch.Generator().manual_seed(seed)
    n_sites = int(torch.randint(12, 31, (), generator=chance))
    return n_sites, times * int(torch.randint(800, 2001, (), generator=chance))


def one_core() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--only", default=f"^(?!{LONG})", help="a pattern for the cases to run")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6))
    parser.add_argument("--times", type=int, nargs="+", default=[1], help="multiples of the rows")
    parser.add_argument("--jobs", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    jobs = []
    for call, family in itertools.product(CALLS, MODELS):
        if chosen := [
            variation
            for variation in (*VARIATIONS, "command line")
            if applies(call, family, variation)
            and re.search(options.only, f"{call} | {family} | {variation}")
        ]:
            jobs += [(call, family, chosen, options.seed, times) for times in options.times]
    with multiprocessing.get_context("spawn").Pool(options.jobs, one_core) as pool:
        results = pool.starmap(costs, jobs, chunksize=1)
    table: dict[str, list[Cost]] = {}
    for (call, family, *_), found in zip(jobs, results, strict=True):
        for variation, cost in found.items():
            table.setdefault(f"{call} | {family} | {variation}", []).append(cost)
    n_sites, n_rows = size(options.seed, options.times[-1])
    print(f"Seed {options.seed}: {n_sites} sites, {n_rows:,} rows\n")
    header = "| Call | Family | Variation | Time | Slow-down | Memory |"
    header += " Growth of time | Memory at first |" * (len(options.times) > 1)
    print(header, "|---|---|---|" + "--:|" * (header.count("|") - 4), sep="\n")
    for name, each in sorted(table.items(), key=lambda item: -item[1][-1].slow_down):
        first, last = each[0], each[-1]
        growth = f" {last.seconds / first.seconds:.1f} | {first.megabytes:.0f} MB |"
        cells = f"{shown(last.seconds)} | {last.slow_down:.1f} | {last.megabytes:.0f} MB |"
        print(f"| {name} | {cells}{growth * (len(each) > 1)}")


if __name__ == "__main__":
    main()
