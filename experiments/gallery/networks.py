"""Is one observed network a random graph, or does it close triangles?

python -m experiments.gallery.networks
"""

import warnings

import numpy as np

import torchstein as ts
from experiments.gallery.common import COLOURS, figure, options, p_text, print_table
from experiments.gallery.sources import data_file

FILES = {"Florentine marriages": "florentine/flo.csv", "Law firm": "lazega/ELwork36.dat"}
TERMS = {
    "Erdős-Rényi": ["edges"],
    "triangles": ["edges", "triangles"],
    "gwesp(0.25)": ["edges", "gwesp(0.25)"],
    "gwesp(0.75)": ["edges", "gwesp(0.75)"],
}
DRAWN = ["Erdős-Rényi", "gwesp(0.75)"]


def shared_partners(graphs: np.ndarray) -> np.ndarray:
    """(graphs, 11): the number of edges whose ends have 0 … 10 neighbours in common."""
    partners = np.where(np.triu(graphs), graphs @ graphs, -1)
    return (partners[..., None] == np.arange(11)).sum((1, 2))


def examine(title: str, network: ts.Data) -> dict[str, np.ndarray]:
    """Print the verdicts, and return 500 graphs from each fit that is not degenerate."""
    models = {name: ts.fit(ts.ERGM, network, terms=terms, rng=0) for name, terms in TERMS.items()}
    losses = ts.compare(models, network, rng=0).table.loss
    counter = ts.ERGM(network.n_sites, {"triangles": 0}, nodes=network.names)
    graphs, rows = {}, []
    for name, model in models.items():
        result, report = ts.gof_test(model, network, rng=0), model.recipe.report
        print(f"\n{title}: {model}\n{result}")
        row = {"model": name, "coefficient": "degenerate", "p": p_text(result)}
        if not report["degenerate"]:
            term = TERMS[name][-1]
            graphs[name] = ts.sample(model, 500, rng=0).numpy()
            low, high = np.quantile(counter.statistics(graphs[name])["triangles"], [0.025, 0.975])
            row["coefficient"] = "{estimate:.2f} ({low:.2f} to {high:.2f})".format(
                **model.summary().loc[term]
            )
            row["triangles"] = f"{low:.0f} to {high:.0f}"
        rows.append(row | {"loss": f"{losses[name]:.1f}"})
    print(f"\n{title}: {counter.statistics(network)['triangles']:.0f} triangles")
    print_table(rows)
    return graphs


def main() -> None:
    folder = options(__doc__).data
    # The table says which fits are degenerate.
    warnings.filterwarnings("ignore", "the fitted ERGM is degenerate")
    with figure("networks") as canvas:
        for axes, (title, file) in zip(canvas.subplots(1, 2), FILES.items(), strict=True):
            network = ts.read(data_file(folder, file))
            graphs = examine(title, network)
            for name, colour in zip(DRAWN, COLOURS[1:], strict=False):
                low, high = np.quantile(shared_partners(graphs[name]), [0.025, 0.975], axis=0)
                axes.fill_between(range(11), low, high, color=colour, alpha=0.35, label=name)
            axes.plot(shared_partners(np.asarray(network)[None])[0], "ko-", label="data")
            axes.set(title=title, xlabel="shared partners of an edge's ends", ylabel="edges")
            axes.legend(frameon=False)


if __name__ == "__main__":
    main()
