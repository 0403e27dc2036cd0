"""Site updates a second for 1,000 Glauber chains, beside dwave-samplers and thrml.

python -m experiments.sampling_speed [--seconds 1]

Every program gets one core, and is timed after it has compiled. The mean energy of its rows shows
that all sample the same law. A peer that is not installed is left out.
"""

import argparse
import importlib.util
import os
import time

import numpy as np
import torch

import torchstein as ts
from torchstein._support.randomness import make_generator

N_CHAINS = 1000
FEWEST_SWEEPS = 20


def dense_model(n_sites=100):
    upper = np.triu(np.random.default_rng(0).normal(size=(n_sites, n_sites)), 1)
    return ts.Ising(((upper + upper.T) * 0.5 / n_sites**0.5).astype(np.float32))


def torchstein(model, sweeps):
    return lambda: ts.sample(model, N_CHAINS, rng=0, sweeps=sweeps).numpy()


def general_path(model, sweeps):
    generator = make_generator(0, "benchmark")

    def run():
        starts = model.initial_codes(N_CHAINS, generator)
        codes = ts.Model.resample(model, starts, model.colour_classes() * sweeps, generator)
        return model.decode(codes).numpy()

    return run


def dwave(model, sweeps):
    import dimod
    from dwave.samplers import SimulatedAnnealingSampler

    couplings = (*model.edges.T.numpy(), -model.weights.detach().numpy())
    problem = dimod.BQM.from_numpy_vectors(np.zeros(model.n_sites), couplings, 0, "SPIN")
    options = {
        "num_reads": N_CHAINS,
        "beta_schedule_type": "custom",
        "beta_schedule": np.ones(sweeps),
        "proposal_acceptance_criteria": "Gibbs",
        "seed": 0,
    }
    return lambda: SimulatedAnnealingSampler().sample(problem, **options).record.sample


def thrml(model, sweeps):
    import jax
    import jax.numpy as jnp
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram, hinton_init

    nodes = [SpinNode() for _ in range(model.n_sites)]
    edges = [(nodes[i], nodes[j]) for i, j in model.edges.tolist()]
    weights = jnp.array(model.weights.detach().numpy())
    law = IsingEBM(nodes, edges, jnp.zeros(len(nodes)), weights, jnp.array(1.0))
    blocks = [Block([nodes[i] for i in sites.tolist()]) for sites in model.colour_classes()]
    program = IsingSamplingProgram(law, blocks, clamped_blocks=[])
    schedule = SamplingSchedule(n_warmup=sweeps, n_samples=1, steps_per_sample=1)
    starts = hinton_init(jax.random.key(0), law, blocks, (N_CHAINS,))
    keys = jax.random.split(jax.random.key(1), N_CHAINS)

    @jax.jit
    @jax.vmap
    def chains(key, start):
        return sample_states(key, program, schedule, start, [], [Block(nodes)])[0][0]

    return lambda: 2 * np.asarray(chains(keys, starts), np.int8) - 1


def measure(program, model, seconds):
    """Millions of updates a second, at the best of three runs, and the mean energy a site."""
    sweeps = FEWEST_SWEEPS
    while True:
        run, times = program(model, sweeps), []
        rows = run()
        for _ in range(3):
            start = time.process_time()
            run()
            times.append(time.process_time() - start)
        if min(times) > seconds / 2:
            break
        sweeps = int(sweeps * seconds / min(times))
    energy = -model.log_density(model.complete_codes(rows)).mean().item() / model.n_sites
    return N_CHAINS * model.n_sites * sweeps / min(times) / 1e6, energy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="the length of a timed run")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    peers = {"dwave-samplers": dwave, "thrml": thrml}
    peers = {name: peer for name, peer in peers.items() if importlib.util.find_spec(peer.__name__)}
    programs = {"torchstein": torchstein, "its general torch path": general_path, **peers}
    models = {
        "10×10 lattice": ts.Ising.lattice((10, 10)),
        "32×32 lattice": ts.Ising.lattice((32, 32)),
        "dense, 100 sites": dense_model(),
    }
    print("Million site updates a second (mean energy a site)\n")
    print(f"| Model | {' | '.join(programs)} | Times the best peer |")
    print("|---" * (len(programs) + 2) + "|")
    for label, model in models.items():
        results = {name: measure(program, model, seconds) for name, program in programs.items()}
        cells = [f"{speed:,.1f} ({energy:.3f})" for speed, energy in results.values()]
        best = max((results[name][0] for name in peers), default=None)
        ratio = f"{results['torchstein'][0] / best:.1f}" if best else "no peer installed"
        print(f"| {label} | {' | '.join(cells)} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
