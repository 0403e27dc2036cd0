"""Model files: safetensors with a format version. They hold no code and no training rows."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any, get_origin

import torch
from safetensors import safe_open
from safetensors.torch import save as to_bytes
from torch import Tensor

from torchstein.data.recipe import Recipe
from torchstein.files import graphical, imports
from torchstein.files.atomic import atomic_write
from torchstein.files.source import Source, opened
from torchstein.model import Model
from torchstein.models import built_from, description

FORMAT_VERSION = 1
_TENSOR = "$tensor"


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write a model of a built-in family, with its names, states and recipe.

    >>> import pathlib, tempfile, torchstein as ts
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     save(ts.Ising.lattice((3, 3)), pathlib.Path(folder, "lattice.safetensors"))
    ...     load(pathlib.Path(folder, "lattice.safetensors")).n_sites
    9
    """
    if not isinstance(model, Model):
        raise ValueError(f"save takes a model and then a path, not a {type(model).__name__}")
    described = description(model)
    for key, parameter in model.named_parameters():
        if (parameter.isnan() | parameter.isposinf()).any():
            raise ValueError(f"the parameter {key} is not finite, so the file could not be loaded")
    if model._training and model._training.is_quick(model):
        # The file will hold no rows to find the errors from. Not every model has any.
        with suppress(ValueError):
            model.summary()
    tensors: dict[str, Tensor] = {}
    recipe = None if model.recipe is None else asdict(model.recipe)
    metadata = {
        "format": "torchstein",
        "format_version": str(FORMAT_VERSION),
        "family": described["family"],
        "config": json.dumps(_pack(described["config"], "config", tensors)),
        "recipe": json.dumps(_pack(recipe, "recipe", tensors)),
    }
    content = to_bytes(tensors, metadata | {"checksum": _checksum(metadata, tensors)})
    with atomic_write(path) as file:
        file.write(content)


def load(path: str | os.PathLike[str], *, fitted: bool | None = None) -> Model:
    """The model in a file from ``ts.save``, or in a UAI, BIF, plmc or adabmDCA file, on the CPU.

    Args:
        path: The file, which may be gzipped.
        fitted: Whether another tool fitted the model to data, so that ``gof_test`` must be told
            which question to ask. By default, plmc and adabmDCA did, and a UAI or BIF file
            is a specification. False also drops the recipe of a saved model.
    """
    with opened(path) as source:
        head = source.head(2**12)
        loader = next((loader for start, loader in _LOADERS if re.match(start, head, re.S)), None)
        if loader is None:
            raise ValueError("it is not a torchstein, UAI, BIF, plmc or adabmDCA model file")
        model = loader(source)
    if fitted is False:
        model.recipe = None
    return imports.mark_fitted(model, "another tool") if fitted and not model.recipe else model


def _load_own(source: Source) -> Model:
    with safe_open(source.path, "pt") as file:
        metadata = file.metadata() or {}
        if metadata.get("format") != "torchstein":
            raise ValueError("it holds tensors, but ts.save did not write it")
        if (version := metadata.get("format_version")) != str(FORMAT_VERSION):
            raise ValueError(
                f"it has format version {version}, and this torchstein reads version "
                f"{FORMAT_VERSION}; upgrade torchstein"
            )
        tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    if metadata.pop("checksum", None) != _checksum(metadata, tensors):
        raise ValueError("it is damaged: its content does not match its checksum")

    def unpack(text: str) -> Any:
        # Each tensor is handed out once, so that a small file cannot stand for a large model.
        return json.loads(
            text, object_hook=lambda item: tensors.pop(item[_TENSOR]) if _TENSOR in item else item
        )

    model = built_from(metadata["family"], unpack(metadata["config"]))
    if (recipe := unpack(metadata["recipe"])) is not None:
        model.recipe = Recipe(**recipe)
        for field in fields(Recipe):
            kind: Any = origin if (origin := get_origin(field.type)) in (dict, list) else field.type
            if not isinstance(getattr(model.recipe, field.name), kind):
                raise ValueError(f"its recipe has a wrong kind of value for {field.name}")
    return model


def _refuse_pickle(source: Source) -> Model:
    raise ValueError("it is a pickle or a zip archive, which could run code and is never loaded")


# A format is known by its first bytes.
_LOADERS: list[tuple[bytes, Callable[[Source], Model]]] = [
    (rb".{4}\0{4}\{", _load_own),
    (rb"(?i)(\xef\xbb\xbf)?(\s|#[^\n]*\n)*(MARKOV|BAYES)\s", graphical.load_uai),
    (
        rb"(\xef\xbb\xbf)?(\s|//[^\n]*\n|/\*(?:(?!\*/).)*\*/)*(network|variable)\s",
        graphical.load_bif,
    ),
    (rb"(\xef\xbb\xbf)?\s*[Jh][ \t]+\d", imports.load_adabmdca),
    (rb".{4}[\x01-\xff]\0\0\0", imports.load_plmc),
    (rb"PK\x03\x04|\x80[\x02-\x05]", _refuse_pickle),
]


def _pack(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """``value`` as JSON, with each tensor moved into ``tensors`` and its key left in its place."""
    if isinstance(value, Tensor):
        key = key if key not in tensors else f"{key}.{len(tensors)}"
        tensors[key] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        return {_TENSOR: key}
    if isinstance(value, dict):
        return {name: _pack(item, f"{key}.{name}", tensors) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_pack(item, f"{key}.{k}", tensors) for k, item in enumerate(value)]
    return value.tolist() if hasattr(value, "tolist") else value


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
