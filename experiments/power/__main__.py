"""python -m experiments.power [--problems NAME …] [--effort K] [--again] [--level]

Finished problems are kept in build/power/, so a run can be stopped, shared out and resumed.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from torch import Generator

from experiments.power import problems, unseen
from experiments.power.contestants import CONTESTANTS, PEERS
from experiments.power.search import Needed, Problem, is_behind, rows_needed, trials

ROOT = Path(__file__).parents[2]
UNSEEN = unseen.PAIRWISE + unseen.HIGHER
#: The moments of all pairs of 400 sites and more would take that peer gigabytes.
TOO_WIDE = (problems.wide_fields, problems.large_lattice)
TUNING = [
    one for one in problems.COMMON + problems.STRUCTURED + problems.GENERAL if one not in TOO_WIDE
]
#: Each set's problems, and its share of the effort.
SETS = {
    "unseen, pairwise": (unseen.PAIRWISE, 2),
    "unseen, higher": (unseen.HIGHER, 2),
    "tuning": (TUNING[::2] + TUNING[1::2], 1),
}
PROBLEMS = {one.__name__: one for one in UNSEEN + TUNING}
TRIALS = {"torchstein": 50, "moments": 100, "KDSD": 30, "MMD": 30, "classifier": 20}
#: A ratio counts as at most this, and no trial has more rows than this.
CAP, MOST_ROWS = 8, 12_800
#: The peers other than moments are dear. They get this many rows for each unit of effort, or ours
#: if that is more, and half of their trials beyond 2,000 rows.
DEAR_ROWS = 3200

Row = dict[str, Needed]


def contest(problem: Problem, effort: int) -> Row:
    """The rows that we need, and those of each peer that is not clearly behind an earlier one.

    The peer "none" holds the most rows that every peer was offered.
    """
    ours = trials(problem, "torchstein", 2 * effort)
    found = {"torchstein": rows_needed(ours, effort * TRIALS["torchstein"], 400, MOST_ROWS)}
    start = int(min(found["torchstein"].rows, MOST_ROWS))
    best = min(CAP * start, max(effort * DEAR_ROWS, start), MOST_ROWS)
    found["none"] = Needed(best, best, best, 0)
    for name in PEERS:
        peer, n_trials = trials(problem, name, 2 * effort), effort * TRIALS[name]
        if name != "moments":
            if is_behind(peer, best):
                continue
            start, n_trials = int(0.8 * best), n_trials // (1 + (best > 2000))
        found[name] = rows_needed(peer, n_trials, start, best)
        best = min(best, int(found[name].rows))
    return found


def measured(problem: Problem, effort: int, again: bool) -> Row:
    path = ROOT / "build" / "power" / f"{problem.__name__}.{effort}.json"
    if again or not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(contest(problem, effort)))
    return {name: Needed(*values) for name, values in json.loads(path.read_text()).items()}


def advantage(row: Row) -> tuple[str, float, float]:
    """The best peer, the log of its rows over ours, and the half-width of a 90% interval."""
    name = min((name for name in row if name != "torchstein"), key=lambda peer: row[peer].rows)
    ours, theirs = row["torchstein"], row[name]
    widths = [np.log(one.high / one.low) / 2 for one in (ours, theirs)]
    return name, np.log(theirs.rows / ours.rows), np.hypot(*widths)


def cell(needed: Needed) -> str:
    rows, low, high = (f"{float(f'{value:.2g}'):,.0f}" for value in needed[:3])
    return f"{rows} ({low}–{high})" if needed.trials else f"> {rows}"


def interval(middle: float, width: float) -> str:
    return "{:.2f} ({:.2f}–{:.2f})".format(*np.exp([middle, middle - width, middle + width]))


def mean_ratio(rows: list[Row]) -> str:
    logs, widths = np.array([advantage(row)[1:] for row in rows]).T
    return interval(logs.mean(), np.linalg.norm(widths) / len(rows))


def levels(n_trials: int, n_rows: int = 400) -> None:
    """How often each variant of each test rejects rows of the unseen problems' own models."""
    generator, pvalues = Generator().manual_seed(0), {name: [] for name in CONTESTANTS}
    for problem in UNSEEN:
        case = problems.instance(problem, 0)
        for codes in case.rows_of(case.model, n_trials * n_rows, generator).split(n_rows):
            for name, test in CONTESTANTS.items():
                pvalues[name].append(test(case, codes, generator))
    for name, found in pvalues.items():
        print(name, (np.array(found) <= 0.05).mean(0), f"of {len(found)}")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=PROBLEMS)
    parser.add_argument("--effort", type=int, default=1, help="multiplies trials and instances")
    parser.add_argument("--again", action="store_true", help="do not use finished problems")
    parser.add_argument("--level", action="store_true", help="test true models instead")
    options, rows = parser.parse_args(), {}
    if options.level:
        return levels(20 * options.effort)
    for title, (members, share) in SETS.items():
        if not (chosen := [one for one in members if one.__name__ in options.problems]):
            continue
        print(f"\n| Problem ({title}) | torchstein | Best peer | Its rows | Ratio |")
        print("|---|--:|---|--:|--:|")
        for problem in chosen:
            row = rows[problem] = measured(problem, share * options.effort, options.again)
            peer, *ratio = advantage(row)
            cells = [f"`{problem.__name__}`", cell(row["torchstein"]), peer, cell(row[peer])]
            print("|", " | ".join([*cells, interval(*ratio)]), "|", flush=True)
        print(f"| geometric mean | | | | **{mean_ratio([rows[one] for one in chosen])}** |")
    for title, members in {"unseen": UNSEEN, "all": rows}.items():
        if some := [rows[one] for one in members if one in rows]:
            print(f"\n{len(some)} problems ({title}): {mean_ratio(some)}")


if __name__ == "__main__":
    main()
