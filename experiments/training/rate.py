"""Rows tested per second on a 10×10 lattice, on two CPU cores and on another device.

It also gives the bytes that a rank contributes to a test on many processes.
"""

import argparse
import time

import torch

import torchstein as ts
from torchstein.data.units import Units
from torchstein.goodness.tally import Tally

BATCH = 2**16


def rate(device: str, n_rows: int) -> float:
    """Rows per second through a monitor, with the rows already on the device."""
    model = ts.Ising.lattice((10, 10), coupling=0.2).to(device)
    rows = model.encode(ts.sample(model, n_rows, rng=0))
    for size in (min(n_rows, BATCH), n_rows):  # The first pass warms up.
        start, monitor = time.perf_counter(), ts.Monitor(model, rng=0)
        for first in range(0, size, BATCH):
            monitor.update(rows.take(slice(first, first + BATCH)))
        monitor.compute()
        seconds = time.perf_counter() - start
    print(f"{device}: {n_rows:,} rows in {seconds:.2f} s, {n_rows / seconds:,.0f} a second")
    return n_rows / seconds


def traffic() -> None:
    model, generator = ts.Ising.lattice((10, 10), coupling=0.2), torch.Generator()
    sums = Tally.start(model, Units("rows", 1), None, 999)
    sums.update(model.encode(ts.sample(model, 1000, rng=0)), torch.arange(1000), generator)
    n_probes = sum(map(len, sums.sums.values()))
    megabytes = sum(values.nbytes for values in sums.sums.values()) / 1e6
    print(f"{n_probes:,} probes: {megabytes:.1f} MB of sums from each rank")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", help="such as cuda; by default, only the CPU is timed")
    parser.add_argument("--rows", type=int, default=1_000_000)
    options = parser.parse_args()
    torch.set_num_threads(min(2, torch.get_num_threads()))
    traffic()
    on_cpu = rate("cpu", options.rows)
    print(f"A billion rows would take {1e9 / on_cpu / 3600:.1f} hours in one such process.")
    if options.device:
        print(
            f"{options.device} is {rate(options.device, options.rows) / on_cpu:.1f} times as fast."
        )


if __name__ == "__main__":
    main()
