"""Are pairwise couplings enough for the Supreme Court, and is party enough for the House?

python -m experiments.gallery.votes
"""

import numpy as np

import torchstein as ts
from experiments.gallery.common import (
    COLOURS,
    figure,
    options,
    p_text,
    print_table,
    ranking,
    sizes,
)
from experiments.gallery.sources import data_file

# fmt: off
JUSTICES = [
    "Rehnquist", "Stevens", "O'Connor", "Scalia", "Kennedy", "Souter", "Thomas", "Ginsburg",
    "Breyer",
]
BILLS = [
    "infants", "water", "budget", "physicians", "El Salvador", "religion", "satellites", "contras",
    "MX", "immigration", "synfuels", "education", "superfund", "crime", "duty-free", "South Africa",
]
# fmt: on


def court(votes: ts.Data) -> dict[str, np.ndarray]:
    """Print the verdicts, and return the law of the majority's size in the data and each fit."""

    def majorities(codes, weights=None) -> np.ndarray:
        ones = codes.sum(1).numpy()
        return np.bincount(np.maximum(ones, 9 - ones), weights)[5:]

    families = {"independent": ts.Independent, "Ising": ts.Ising, "K-pairwise": ts.KPairwise}
    models = {name: ts.fit(family, votes, method="exact") for name, family in families.items()}
    comparison = ts.compare(models, votes, rng=0)
    laws, rows = {"data": majorities(votes.codes) / len(votes)}, []
    for name, model in models.items():
        result = ts.gof_test(model, votes, rng=0)
        print(f"\n{name}\n{result}")
        laws[name] = majorities(ts.exact.states(model), ts.exact.probabilities(model))
        rows.append(
            {"model": name, "p": p_text(result)} | ranking(comparison, name) | sizes(result)
        )
    print_table(rows)
    correlations = np.corrcoef(np.asarray(votes).T)
    print(
        f"The least correlation is {correlations.min():.2f}, "
        f"and {(models['Ising'].weights < 0).sum()} of 36 couplings are negative."
    )
    print_table([{"majority of": name} | dict(enumerate(law, 5)) for name, law in laws.items()])
    return laws


def house(members: ts.Data) -> ts.Result:
    """Print the verdicts, and return that on the model in which party explains every vote."""
    party = np.arange(members.n_sites) == 0
    with_party, among_votes = party[:, None] ^ party, np.outer(~party, ~party)
    graphs = {
        "independent": np.zeros_like(with_party),
        "independent given party": with_party,
        "Ising": among_votes,
        "Ising with party": with_party | among_votes,
    }
    models = {name: ts.fit(ts.Ising, members, graph=graph, rng=0) for name, graph in graphs.items()}
    comparison = ts.compare(models, members, sites=BILLS, rng=0)
    results, rows = {}, []
    for name, graph in graphs.items():
        # A model that ignores party makes no claim about it.
        kept = ~party | graph[0].any()
        data = members.select(kept)
        model = ts.fit(ts.Ising, data, graph=graph[kept][:, kept], rng=0)
        cautious = ts.gof_test(model, data, rng=0)
        results[name] = ts.gof_test(model, data, independent=True, rng=0)
        print(f"\n{name}\n{results[name]}")
        rows.append(
            {"model": name, "p": p_text(cautious), "effective rows": round(cautious.effective_rows)}
            | {"p, if independent": p_text(results[name])}
            | ranking(comparison, name)
            | sizes(results[name])
        )
    print_table(rows)
    return results["independent given party"]


def main() -> None:
    folder = options(__doc__).data
    cases = ts.read(data_file(folder, "scotus/SCOTUS_n9_N895_Data.dat"))
    members = ts.read(data_file(folder, "house_votes/house-votes-84.data"))
    laws = court(ts.as_data(cases, names=JUSTICES))
    beyond_party = house(ts.as_data(members, names=["party", *BILLS]))

    with figure("votes", (11, 4.6)) as canvas:
        majority, pairs = canvas.subplots(1, 2)
        splits, shares = [f"{k} to {9 - k}" for k in range(5, 10)], laws.pop("data")
        errors = 1.96 * np.sqrt(shares * (1 - shares) / len(cases))
        majority.bar(splits, shares, yerr=errors, color="#dddddd", label="data, with 95% limits")
        for (name, law), colour in zip(laws.items(), COLOURS, strict=False):
            majority.plot(splits, law, "o-", color=colour, label=name)
        majority.set(title="The court: size of the majority", ylabel="share of cases")
        majority.legend(frameon=False, loc="upper center")
        scores = beyond_party.pair_scores[1:, 1:]
        image = pairs.imshow(scores, cmap="RdBu_r", vmin=-abs(scores).max(), vmax=abs(scores).max())
        pairs.set_xticks(range(len(BILLS)), BILLS, rotation=90)
        pairs.set_yticks(range(len(BILLS)), BILLS)
        pairs.set_title("The House: what party leaves unexplained")
        canvas.colorbar(image, label="standard deviations")


if __name__ == "__main__":
    main()
