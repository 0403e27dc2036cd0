"""python -m experiments.power [--problems NAME …] [--effort K] [--again]

Finished problems are kept in build/power/, so a run can be stopped, shared out and resumed.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from experiments.power import problems
from experiments.power.contestants import PEERS
from experiments.power.search import Needed, Problem, is_behind, rows_needed, trials
from experiments.power.unseen import UNSEEN

ROOT = Path(__file__).parents[2]
SETS = {"unseen": UNSEEN, "structured": problems.STRUCTURED, "general": problems.GENERAL[::3]}
PROBLEMS = {one.__name__: one for one in UNSEEN + problems.STRUCTURED + problems.GENERAL}
TRIALS = {"torchstein": 80, "moments": 120, "KDSD": 30, "MMD": 30, "classifier": 30}
#: A ratio counts as at most this, and no trial has more rows than this.
CAP, MOST_ROWS = 8, 12_800
#: The peers other than moments are dear. They get this many rows at most, and half of their trials
#: beyond a third of that. Where none of them is ahead by then, the ratio is a lower bound.
DEAR_ROWS = 3600

Row = dict[str, Needed]


def contest(problem: Problem, effort: int) -> Row:
    """The rows that we need, and those of each peer that is not clearly behind an earlier one."""
    ours = trials(problem, "torchstein", 2 * effort)
    found = {"torchstein": rows_needed(ours, effort * TRIALS["torchstein"], 200, MOST_ROWS)}
    start = int(min(found["torchstein"].rows, MOST_ROWS))
    best = min(CAP * start, MOST_ROWS)
    for name in PEERS:
        peer, n_trials = trials(problem, name, 2 * effort), effort * TRIALS[name]
        first, most = start, best
        if name != "moments":
            best = min(best, DEAR_ROWS)
            first, most = int(0.7 * best), DEAR_ROWS
            if is_behind(peer, best):
                continue
            n_trials //= 1 + (3 * best > DEAR_ROWS)
        found[name] = rows_needed(peer, n_trials, first, most)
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
    name = min(row.keys() & PEERS, key=lambda peer: row[peer].rows)
    ours, theirs = row["torchstein"], row[name]
    ratio = min(theirs.rows, DEAR_ROWS) / ours.rows
    widths = [np.log(one.high / one.low) / 2 for one in (ours, theirs)]
    if ratio >= CAP or theirs.rows > DEAR_ROWS:
        return "none", np.log(min(ratio, CAP)), widths[0]
    return name, np.log(ratio), np.hypot(*widths)


def cell(needed: Needed) -> str:
    rows, low, high = (f"{float(f'{value:.2g}'):,.0f}" for value in needed[:3])
    return f"{rows} ({low}–{high})"


def interval(middle: float, width: float) -> str:
    return "{:.2f} ({:.2f}–{:.2f})".format(*np.exp([middle, middle - width, middle + width]))


def mean_ratio(rows: list[Row]) -> str:
    logs, widths = np.array([advantage(row)[1:] for row in rows]).T
    return interval(logs.mean(), np.linalg.norm(widths) / len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--effort", type=int, default=1, help="multiplies trials and instances")
    parser.add_argument("--again", action="store_true", help="do not use finished problems")
    options, rows = parser.parse_args(), []
    sets = {"chosen": [PROBLEMS[name] for name in options.problems]} if options.problems else SETS
    for title, members in sets.items():
        print(f"\n| Problem ({title}) | torchstein | Best peer | Its rows | Ratio |")
        print("|---|--:|---|--:|--:|")
        for problem in members:
            rows.append(row := measured(problem, options.effort, options.again))
            peer, *ratio = advantage(row)
            beyond = f"> {min(CAP * row['torchstein'].rows, DEAR_ROWS):,.0f}"
            theirs = cell(row[peer]) if peer in row else beyond
            cells = [f"`{problem.__name__}`", cell(row["torchstein"]), peer, theirs]
            print("|", " | ".join([*cells, interval(*ratio)]), "|", flush=True)
        print(f"| geometric mean | | | | **{mean_ratio(rows[-len(members) :])}** |")
    print(f"\nOver all {len(rows)} problems: {mean_ratio(rows)}")


if __name__ == "__main__":
    main()
