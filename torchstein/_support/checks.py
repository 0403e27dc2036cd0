"""Checks on the arrays that models are built from, and on counts."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor


def float_tensor(
    values: Any, argument: str, *, like: Tensor | None = None, allow_zeros: bool = False
) -> Tensor:
    """A private, finite copy of ``values``, in float32 or float64, or in the type of ``like``.

    ``allow_zeros`` lets through -inf, the logarithm of a hard zero.
    """
    if not isinstance(values, Tensor):
        try:
            listed = isinstance(values, list | tuple | int | float)
            array = np.array(values, dtype=np.float64 if listed else None)
            values = torch.from_numpy(array)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{argument} must be an array of numbers: {error}") from None
        if listed and like is None:
            values = values.to(torch.get_default_dtype())
    tensor: Tensor = values.detach().clone()
    if like is not None:
        tensor = tensor.to(like.device, like.dtype)
    elif tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.to(torch.get_default_dtype())
    bad = ~(tensor.isfinite() | (tensor == -torch.inf)) if allow_zeros else ~tensor.isfinite()
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise ValueError(f"{argument} must be finite, but entry {where} is {tensor[tuple(where)]}")
    return tensor


def check_count(value: Any, argument: str, least: int = 1) -> int:
    """``value``, if it is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{argument} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def check_shape(tensor: Tensor, argument: str, shape: tuple[int, ...]) -> Tensor:
    """``tensor``, if it has this shape."""
    if tensor.shape != shape:
        raise ValueError(f"{argument} must have shape {shape}, not {tuple(tensor.shape)}")
    return tensor
