"""How surveys write answers down: codes for no answer, tick boxes, and numbers for labels."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from torchstein.data.recoding import relabel, translate, without_unseen
from torchstein.data.states import State, States, as_numbers, fold, plain, show, usual_pair
from torchstein.data.table import Data, code_dtype

Labels = Mapping[State, State]

# Codes that no scale is likely to end on: 99, 998, 77, -9, -88 and their like.
_PLAIN_CODE = re.compile(r"-?(9+[6-9]|77+|88+)|-[789]")
# A pile of answers on a code is refused when a smooth law would make it so rarely.
_CHANCE = 1 / 50
# In fewer rows than this, an answer may be absent by chance.
_FEWEST_ROWS = 10


def listed(given: Any) -> list[Any]:
    """An option that is nothing, one value or several, as a list."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [] if given is None else [given]
    return list(given)


def by_column(given: Any, names: Sequence[str], argument: str) -> list[Any]:
    """For each site, its entry in a dict by name, or else all of ``given``."""
    if not isinstance(given, Mapping):
        return [given] * len(names)
    entries = {fold(str(name)): entry for name, entry in given.items()}
    known = set(map(fold, names))
    if unknown := [name for name in given if fold(str(name)) not in known]:
        raise ValueError(f"{argument}= names {show(unknown)}, but the sites are {show(names)}")
    return [given.get(name, entries.get(fold(name))) for name in names]


def without_values(data: Data, missing: Any, labels: Sequence[Labels] | None = None) -> Data:
    """``data`` with the values in ``missing`` made missing. A value also goes by its label."""
    if not listed(missing):
        return data
    columns = []
    for site, given in enumerate(by_column(missing, data.names, "missing")):
        marks = {fold(plain(mark)) for mark in listed(given)}
        marks |= {as_numbers((mark,))[0] or mark for mark in marks} | set(map(str, marks))
        named = labels[site] if labels else {}
        columns.append(
            [None if {fold(v), fold(named.get(v, v))} & marks else v for v in data.states[site]]
        )
    return relabel(data, columns)


def refuse_unclear(data: Data, keep: Any, ticks: bool | None) -> None:
    """Refuse what could be either answers or the lack of them, where the caller has not said."""
    kept = {as_numbers((plain(value),))[0] for value in listed(keep)}
    if texts := [text for text in _second_header(data) if text not in kept]:
        raise ValueError(
            f"the first row holds {show(texts, 3)}, which no other row has, as a second header of "
            "questions or units would. If so, remove the row; if they are answers, give them as "
            "keep= to ts.read or ts.as_data"
        )
    found = _missing_codes(data, kept)
    if found:
        name, codes = data.names[min(found)], sorted(set().union(*found.values()))
        answers = sorted(set(data.states[min(found)]) - found[min(found)])
        others = f" and {len(found) - 1} more hold" if len(found) > 1 else " holds"
        raise ValueError(
            f"column {name!r}{others} {show(codes)}, apart from the answers ({show(answers)}), "
            f"as surveys mark a missing one. If so, give missing={codes} to ts.read or "
            f"ts.as_data; if they are answers, give keep={codes}"
        )
    if ticks is None:
        refuse_tick_boxes(data)


def refuse_tick_boxes(data: Data) -> None:
    """Refuse columns that show only blanks and their last state, even if a model has another."""
    lowest = data.codes.where(data.codes >= 0, data.codes.max()).amin(0).tolist()
    pairs = zip(data.states, lowest, strict=True)
    shown = tuple(kind[1:] if len(kind) == 2 and code == 1 else kind for kind, code in pairs)
    if boxes := _tick_boxes(replace(data, states=shown)):
        raise ValueError(
            f"the columns {show([data.names[site] for site in boxes])} never show a second value, "
            "only one value and blanks, as tick boxes do. Give ticks=True to ts.read or "
            "ts.as_data if a blank means 0, or ticks=False if it is a missing value"
        )


def hint(value: State, states: States) -> str:
    """The end of a message about a value that is none of ``states``: the option that may help."""
    if _PLAIN_CODE.fullmatch(str(value)) or value in (8, 9):
        return ". If it marks a missing value, give it as missing= to ts.read or ts.as_data"
    if not isinstance(value, str) and all(isinstance(state, str) for state in states):
        return ". Say what the numbers stand for with labels= in ts.read or ts.as_data"
    return ""


def _second_header(data: Data) -> list[State]:
    """The texts that only the first row has, if it has them in most columns of few values."""
    if len(data) < 2 * _FEWEST_ROWS:
        return []
    sites = [site for site, kind in enumerate(data.states) if 2 * len(kind) <= len(data)]
    first = {
        site: value
        for site, code in zip(sites, data.codes[0, sites].tolist(), strict=True)
        if code >= 0 and isinstance(value := data.states[site][code], str) and len(value) > 1
    }
    if len(first) < 2:
        return []
    later = set().union(*without_unseen(data.take(slice(1, None))).states)
    texts = [text for text in first.values() if text not in later and not usual_pair([text])]
    return list(dict.fromkeys(texts)) if 2 * len(texts) > max(len(sites), 2) else []


def _missing_codes(data: Data, kept: set[State | None]) -> dict[int, set[int]]:
    """The sites that show codes for no answer, each by itself or in the table as a whole."""
    sites: dict[States, list[int]] = {}
    for site, (kind, declared) in enumerate(zip(data.states, data.ordered, strict=True)):
        if not declared:
            sites.setdefault(kind, []).append(site)
    sites = {kind: at for kind, at in sites.items() if kind and all(type(v) is int for v in kind)}
    ends = {end(set(kind) - kept, default=0) for kind in sites for end in (min, max)}
    if not any(_is_code(end) for end in ends) or ends <= {-1, 1}:
        return {}
    counts: dict[int, Counter[Any]] = {}
    for kind, at in sites.items():
        for site in at:
            seen = (data.codes[:, site].int() + 1).bincount()[1:].tolist()
            pairs = zip(kind, seen, strict=False)
            counts[site] = Counter({value: n for value, n in pairs if n and value not in kept})
    everywhere = _codes_among(sum(counts.values(), Counter()), _CHANCE)
    found = {
        site: (everywhere & own.keys()) | _codes_among(own, _CHANCE / len(counts))
        for site, own in counts.items()
    }
    return {site: codes for site, codes in found.items() if codes}


def _is_code(value: Any) -> bool:
    return -9 <= value < 0 or value in (7, 8, 9) or bool(_PLAIN_CODE.fullmatch(str(value)))


def _codes_among(counts: Mapping[int, int], chance: float) -> set[int]:
    """The values at either end that look like codes, and stand apart from the others."""
    found: set[int] = set()
    for sign in (1, -1):
        values = [v for v in counts if sign * v > 0 or not _PLAIN_CODE.fullmatch(str(v))]
        values.sort(reverse=sign < 0)
        n_answers, codes = len(values), []
        while n_answers > 2 and sign * values[n_answers - 1] > 0:
            n_answers -= 1
            if not _is_code(values[n_answers]):
                break
            if _stand_apart(values[:n_answers], values[n_answers:], counts, chance):
                codes = values[n_answers:]
        found.update(codes)
    return found


def _stand_apart(
    answers: list[int], codes: list[int], counts: Mapping[int, int], chance: float
) -> bool:
    """Whether ``codes``, which go on from the end of ``answers``, are no part of their scale."""
    step = max(abs(second - first) for first, second in pairwise(answers))
    n_codes, n_answers = (sum(map(counts.__getitem__, part)) for part in (codes, answers))
    if not (_PLAIN_CODE.fullmatch(str(codes[0])) and answers[-1] / codes[0] <= 1 / 2):
        # A digit or -1 could be an answer, so it must be a rare value beside a whole scale.
        whole = (step == 1 and min(answers) in (0, 1)) or set(answers) == {-1, 1}
        rare = 2 * n_codes / len(codes) < n_answers / len(answers)
        # Scales of up to five answers use 8 alone for "don't know"; longer ones may be counts.
        usual = 9 in codes or (codes[0] == 8 and len(answers) <= 5) or codes[0] < 0
        if not (whole and rare and usual) or codes[-1] == -max(answers):
            return False
    # Had the scale gone on, these rows could as well have fallen in the gap before the codes.
    places = abs(codes[0] - answers[-1]) / step
    return places > 1 and places**-n_codes < chance


def _is_tick(values: States) -> bool:
    """Whether a column shows at most one value, and that is not 0 or no."""
    pair = usual_pair(values)
    return not values or (len(values) == 1 and not (pair and fold(values[0]) == pair[0]))


def _tick_boxes(data: Data) -> list[int]:
    """The columns of one value and blanks, if blanks are far rarer in the columns of more."""
    single = [site for site, kind in enumerate(data.states) if len(kind) == 1 and _is_tick(kind)]
    if not single or len(data) < _FEWEST_ROWS:
        return []
    blanks = data.missing.count_nonzero(0)
    varied = [site for site, kind in enumerate(data.states) if len(kind) > 1]
    if not varied:
        return [site for site in single if blanks[site]]
    usual = float(blanks[varied].double().quantile(0.9))
    fewest = max(_FEWEST_ROWS, 2 * usual, len(data) / 10)
    return [site for site in single if fewest <= blanks[site] <= len(data) - _FEWEST_ROWS]


def with_ticks(data: Data) -> Data:
    """``data`` with each column of one value as a tick box: 1 for that value, and 0 for a blank."""
    boxes = list(map(_is_tick, data.states))
    chosen = torch.tensor(boxes, device=data.codes.device)
    return replace(
        data,
        codes=data.codes + chosen.to(data.codes.dtype),
        states=tuple((0, 1) if box else kind for box, kind in zip(boxes, data.states, strict=True)),
    )


def with_labels(data: Data, labels: Any) -> Data:
    """``data`` with 0, 1, … replaced by the user's ``labels``, for all sites or by name."""
    if labels is None:
        return data
    if isinstance(labels, Mapping):  # Those of a whole network also suit some of its columns.
        labels = {name: labels[name] for name in labels if str(name) in data.names} or labels
    tables = [
        dict(given if isinstance(given, Mapping) else enumerate(map(plain, listed(given))))
        for given in by_column(labels, data.names, "labels")
    ]
    for name, values, table in zip(data.names, data.states, tables, strict=True):
        if table and (stray := [value for value in values if value not in table]):
            raise ValueError(
                f"column {name!r} holds {show(stray)}, but labels= covers {show(list(table))}"
            )
    return labelled(data, tables)


def labelled(data: Data, tables: Sequence[Labels]) -> Data:
    """``data`` with each site's values replaced by their labels, where its table has any.

    The labels keep the table's order, except that no comes before yes however they are numbered.
    """
    states, lookups, ordered = [], [], []
    for values, declared, table in zip(data.states, data.ordered, tables, strict=True):
        kind = tuple(dict.fromkeys(table.values())) if table else values
        index = {label: k for k, label in enumerate(kind)}
        states.append(kind)
        lookups.append([index[table.get(value, value)] for value in values])
        ordered.append(not usual_pair(kind) if table else declared)
    codes = translate(data.codes, lookups, max(map(len, states)))
    return replace(data, codes=codes, states=tuple(states), ordered=tuple(ordered))


def with_marks_among(data: Data, states: Sequence[States]) -> Data:
    """``data`` with a value again wherever its file's mark, such as NA, is one of ``states``."""
    marks = data.marks
    if marks is None or marks.shape != data.shape:
        return data
    back = [
        (site, code, mark)
        for site, kind in enumerate(marks.states)
        for code, mark in enumerate(kind)
        if mark in states[site] and mark not in data.states[site]
    ]
    if not back:
        return data
    kinds = list(data.states)
    codes = data.codes.to(code_dtype(max(map(len, kinds)) + len(back)), copy=True)
    for site, code, mark in back:
        codes[marks.codes[:, site] == code, site] = len(kinds[site])
        kinds[site] += (mark,)
    return replace(data, codes=codes, states=tuple(kinds))
