"""The samples that ``torchstein difference`` compares: several files, or parts of one."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torchstein as ts
from torchstein.cli import work
from torchstein.cli.options import Reading

if TYPE_CHECKING:
    from torchstein import Data

#: The flags that say which rows a file has, whatever its columns mean.
_LAYOUT = "counts missing keep header separator encoding variable site_axis format"


def read_samples(
    paths: list[Path], by: str | None, reading: Reading, device: str, independent: bool
) -> tuple[dict[str, Any], "Data"]:
    """The arguments of ``difference_test``, and a table with the notes on all the files."""
    if (by is None) == (len(paths) == 1):
        raise ValueError("give two or more files, or one file and --by COLUMN")
    if by is not None:
        labels = _column(paths[0], by, reading)
        quoted = '"' + by.replace('"', '""') + '"'
        others = replace(reading, exclude=[*(reading.exclude or ()), quoted])
        data = work.read(paths[0], others, device, independent)
        if len(labels) != len(data):
            raise ValueError("with --by, name the column of counts by --counts")
        return {"samples": data, "by": labels}, data
    distinct = len({path.stem for path in paths}) == len(paths)
    names = [path.stem if distinct else str(path) for path in paths]
    if len(set(names)) < len(names):
        raise ValueError("one of the files is given twice")
    tables = [work.read(path, reading, device, independent) for path in paths]
    notes = tuple(dict.fromkeys(note for table in tables for note in table.notes))
    return {"samples": dict(zip(names, tables, strict=True))}, replace(tables[0], notes=notes)


def _column(path: Path, name: str, reading: Reading) -> Any:
    """The column by itself, so that its labels are not taken for states of the sites."""
    import numpy as np
    import pandas as pd

    options = {key: value for key, value in reading.keywords().items() if key in _LAYOUT.split()}
    if isinstance(marks := options.get("missing"), dict):
        options["missing"] = marks.get(name)
    try:
        column = ts.read(path, columns=[name], **options)
    except ValueError as error:
        raise ValueError(str(error).replace("columns= names", "--by names")) from None
    return pd.Series(np.asarray(column)[:, 0], name=name)
