"""How wrong are the gallery's main models of symptoms and votes?

python -m experiments.gallery.conclusions
"""

import torchstein as ts
from experiments.gallery.common import options
from experiments.gallery.sources import data_file
from experiments.gallery.votes import BILLS, JUSTICES


def main() -> None:
    folder = options(__doc__).data

    def read(name: str, **how: object) -> ts.Data:
        return ts.read(data_file(folder, name), **how)

    court = ts.as_data(read("scotus/SCOTUS_n9_N895_Data.dat"), names=JUSTICES)
    house = ts.as_data(read("house_votes/house-votes-84.data"), names=["party", *BILLS])
    with_party = [[(a == "party") != (b == "party") for a in house.names] for b in house.names]
    cases = {
        "lsat6": (read("lsat6/lsat6.csv"), ts.Ising, {}),
        "adhd": (read("adhd/adhd.csv", exclude="group"), ts.Ising, {}),
        "wenchuan": (read("wenchuan/wenchuan.csv"), ts.Ordinal, {}),
        "the court": (court, ts.Ising, {"method": "exact"}),
        "the House, given party": (house, ts.Ising, {"graph": with_party}),
    }
    for name, (data, family, how) in cases.items():
        result = ts.gof_test(ts.fit(family, data, rng=0, **how), data, n_resamples=99, rng=0)
        print(f"\n{name}\n{result}", flush=True)


if __name__ == "__main__":
    main()
