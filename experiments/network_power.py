"""Power on one graph of 20 nodes, beside the graph kernel Stein statistic and degree tests.

The model has (edges, 2-stars, triangles) = (−2, 0, 0.01), and the data's 2-star coefficient varies.

    python -m experiments.network_power
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.sparse import csr_array

import torchstein as ts
from torchstein._support.progress import progress

N_NODES, LEVEL, WL_ROUNDS = 20, 0.05, 3
STARS = (-0.5, -0.4, -0.3, -0.2, -0.1, 0.0, 0.05, 0.1, 0.2, 0.5)
FIGURE = Path(__file__).parents[1] / "docs" / "figures" / "network_power.png"
FIRST, SECOND = np.triu_indices(N_NODES, 1)


def model_with(stars: float) -> ts.ERGM:
    return ts.ERGM(N_NODES, {"edges": -2.0, "kstar(2)": stars, "triangles": 0.01})


def draw(stars: float, count: int, seed: int) -> np.ndarray:
    return ts.sample(model_with(stars), count, sweeps=200, rng=seed).numpy().astype(np.uint64)


def scramble(labels: np.ndarray) -> np.ndarray:
    labels = (labels + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return (labels ^ (labels >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


def weisfeiler_lehman(graphs: np.ndarray) -> csr_array:
    """Each graph's counts of node labels, over all rounds of relabelling by neighbours."""
    rounds = [np.zeros(graphs.shape[:2], np.uint64)]
    for _ in range(WL_ROUNDS):
        own = scramble(rounds[-1])
        rounds.append(scramble(own + np.einsum("gij,gj->gi", graphs, scramble(own))))
    labels = np.concatenate(rounds, 1)
    rows = np.arange(len(graphs)).repeat(labels.shape[1])
    return csr_array((np.ones(labels.size), (rows, pd.factorize(labels.ravel())[0])))


def gkss(graph: np.ndarray, chances: np.ndarray) -> tuple[float, float]:
    """Xu and Reinert's statistic with the Weisfeiler-Lehman kernel, on all dyads.

    With φ the kernel's features and x^s the graph with dyad s flipped, the Glauber operator gives
    ‖Σ_s |x_s − q_s| (φ(x^s) − φ(x))‖². The authors' program computes ‖Σ_s (x_s − q_s) u_s‖²,
    where u_s is φ(x^s) + φ(x) at unit length. Both are returned.
    """
    dyads = np.arange(len(FIRST))
    flipped = np.repeat(graph[None], len(dyads) + 1, 0)
    flipped[dyads, FIRST, SECOND] = flipped[dyads, SECOND, FIRST] = 1 - graph[FIRST, SECOND]
    features = weisfeiler_lehman(flipped)
    others, own = features[:-1], features[[-1]].toarray()[0]
    residuals = graph[FIRST, SECOND] - chances
    operator = abs(residuals) @ others - abs(residuals).sum() * own
    scaled = residuals / np.sqrt(others.power(2).sum(1) + 2 * others @ own + own @ own)
    program = scaled @ others + scaled.sum() * own
    return operator @ operator, program @ program


def degree_shares(graphs: np.ndarray) -> np.ndarray:
    return (graphs.sum(2)[..., None] == np.arange(N_NODES)).mean(1)


def peers(graphs: np.ndarray, null: np.ndarray) -> pd.DataFrame:
    """Each peer's statistic for each graph. Larger is worse."""
    chances = model_with(0.0).prob_one(graphs).detach().numpy()
    table = pd.DataFrame(map(gkss, graphs, chances), columns=["gKSS operator", "gKSS program"])
    table["degree distribution"] = abs(degree_shares(graphs) - degree_shares(null).mean(0)).sum(1)
    table["degree spread"] = ((graphs.sum(2) - null.sum(2).mean()) ** 2).mean(1)
    return table


def plot(power: pd.DataFrame, trials: int) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, curve in power.items():
        ours = name == "torchstein"
        style = {"color": "black", "linewidth": 2.2, "zorder": 3} if ours else {"linewidth": 1.2}
        axes.plot(curve, marker="o", markersize=3, label=name, **style)
    axes.axhline(LEVEL, color="grey", linewidth=0.8, linestyle=":")
    axes.set(xlabel="2-star coefficient of the data", ylabel=f"share of {trials} graphs rejected")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trials", type=int, default=500)
    trials = parser.parse_args().trials
    model, null = model_with(0.0), draw(0.0, 4999, seed=0)
    limits = peers(null, null).quantile(1 - LEVEL)
    rows = {}
    for seed, stars in enumerate(progress(STARS, "Coefficients"), 1):
        graphs = draw(stars, trials, seed)
        ours = [
            ts.gof_test(model, graph, rng=seed * trials + k).pvalue <= LEVEL
            for k, graph in enumerate(graphs)
        ]
        rows[stars] = {"torchstein": np.mean(ours), **(peers(graphs, null) > limits).mean()}
    power = pd.DataFrame(rows).T
    print(power.round(3).to_string(), "\n\nMean power away from 0:")
    print(power.drop(0.0).mean().round(3).to_string())
    plot(power, trials)


if __name__ == "__main__":
    main()
