"""Files that hold typed values: NumPy and MATLAB arrays."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchstein._support import limits
from torchstein.data.containers import as_seen
from torchstein.data.table import Data
from torchstein.files.frames import first_values, from_frame
from torchstein.files.interpretation import interpret
from torchstein.files.options import Options
from torchstein.files.roles import assign_roles
from torchstein.files.source import Source

Shape = tuple[int, ...]

_ONE_BYTE = ("logical", "int8", "uint8")


def read_npy(source: Source, options: Options) -> Data:
    """A NumPy array."""
    return from_array(_map_npy(source.path), options)


def read_npz(source: Source, options: Options) -> Data:
    """One array of a NumPy archive, or a SciPy sparse matrix."""
    with source.archive() as archive:
        members = [name for name in archive.namelist() if name.endswith(".npy")]
        shapes = {}
        for member in members:
            with archive.open(member) as file:
                first = np.lib.format.read_magic(file) == (1, 0)
                read = getattr(np.lib.format, f"read_array_header_{1 if first else 2}_0")
                shape, _, dtype = read(file)
            if math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
                raise ValueError(f"{member} claims the shape {shape}, but is too short for it")
            shapes[member.removesuffix(".npy")] = shape
        if {"format", "shape", "data"} <= shapes.keys():
            from scipy.sparse import load_npz

            return from_array(load_npz(source.path), options)
        member = f"{choose(shapes, options.variable)}.npy"
        return from_array(_map_npy(Path(archive.extract(member, source.scratch))), options)


def _map_npy(path: Path) -> np.ndarray:
    """The array, mapped and not loaded, so that its header can claim no memory."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        if "Python objects" in str(error):
            raise ValueError("the array holds pickled objects, which are never loaded") from None
        raise ValueError(f"it is not a whole NumPy array: {error}") from None


def read_matlab(source: Source, options: Options) -> Data:
    """One variable of a MATLAB file."""
    from scipy.io import loadmat, matlab, whosmat

    with source.path.open("rb") as file:
        if matlab.matfile_version(file)[0] == 2:
            return _read_matlab_hdf5(source, options)
        listed = whosmat(file)
        containers = ("cell", "struct", "object", "function", "opaque", "char")
        shapes = {name: shape for name, shape, kind in listed if kind not in containers}
        name = choose(shapes, options.variable)
        kind = next(kind for listed_name, _, kind in listed if listed_name == name)
        limits.check_unpacked(math.prod(shapes[name]) * (1 if kind in _ONE_BYTE else 8))
        return from_array(loadmat(file, variable_names=[name])[name], options)


def _read_matlab_hdf5(source: Source, options: Options) -> Data:
    import h5py

    with h5py.File(source.path) as file:
        # Links and external storage would read other files.
        items = {n: file[n] for n in file if isinstance(file.get(n, getlink=True), h5py.HardLink)}
        shapes = {
            name: item.shape[::-1]
            for name, item in items.items()
            if isinstance(item, h5py.Dataset) and item.dtype.kind in "biuf"
            if not (item.external or item.is_virtual)
        }
        item = items[choose(shapes, options.variable)]
        limits.check_unpacked(item.nbytes)
        return from_array(item[()].T, options)


def choose(shapes: Mapping[str, Shape], variable: str | None) -> str:
    """The array that is named, or else the only one that can be a table."""
    tables = [name for name, shape in shapes.items() if sum(size > 1 for size in shape) > 1]
    candidates = [name for name in shapes if name == variable] if variable else tables or [*shapes]
    if len(candidates) != 1:
        held = ", ".join(f"{name!r} of shape {shape}" for name, shape in list(shapes.items())[:12])
        raise ValueError(f"choose an array with variable=; the file holds {held or 'no numbers'}")
    return candidates[0]


def from_array(array: Any, options: Options) -> Data:
    shape, axis = array.shape, options.site_axis
    if 0 in shape:
        raise ValueError(f"the array has no rows: its shape is {shape}")
    if array.dtype.names and len(shape) == 1:
        import pandas as pd

        return from_frame(pd.DataFrame(array), options)
    if len(shape) < 2 or array.dtype.kind not in "biufUS":
        raise ValueError(f"the array is not a table: it has shape {shape} and type {array.dtype}")
    if axis is None and len(shape) == 3 and _is_adjacency(array[0]):
        from torchstein.models.ergm.networks import as_networks

        return replace(as_networks(array), notes=("the array is a stack of adjacency matrices",))
    if axis is None and len(shape) > 2:
        raise ValueError(f"the array has shape {shape}; say which axis is the sites by site_axis=")
    axis = 1 if axis is None else axis
    if not -len(shape) <= axis < len(shape):
        raise ValueError(f"site_axis={axis} is not an axis of an array of shape {shape}")
    limits.check_size(math.prod(shape) // shape[axis], shape[axis])
    if hasattr(array, "toarray"):
        limits.check_unpacked(math.prod(shape) * array.dtype.itemsize)
        if hasattr(array, "check_format"):  # SciPy trusts the indices, and would crash on them.
            array.check_format(full_check=True)
        array = array.toarray()
    array = np.moveaxis(array, axis, -1)
    table = array.reshape(-1, shape[axis])
    table = table.astype(str) if table.dtype.kind == "S" else table
    # An array's index is one of its first columns.
    sample = [first_values(table[:1000, k]) if k < 10 else [] for k in range(table.shape[1])]
    roles = assign_roles(None, table.shape[1], sample, options)
    sites = table if roles.sites == list(range(table.shape[1])) else table[:, roles.sites]
    data = interpret(as_seen(sites), options)
    n_groups = len(array)
    if array.ndim > 2 and 1 < n_groups < len(data):
        data = replace(
            data,
            groups=torch.arange(n_groups).repeat_interleave(len(data) // n_groups),
            notes=(f"the file's {n_groups:,} slices are independent groups",),
        )
    return roles.annotate(data, {role: table[:, k].tolist() for role, k in roles.extras.items()})


def _is_adjacency(matrix: np.ndarray) -> bool:
    """Whether it has ties, all of them mutual, and none of a node with itself."""
    mutual = matrix.dtype.kind in "biuf" and np.array_equal(matrix, matrix.T)
    return bool(mutual and matrix.any() and not matrix.diagonal().any())
