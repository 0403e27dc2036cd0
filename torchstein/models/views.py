"""The tensors that a model shows its users, which NumPy and pandas can read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn


def _as_array(tensor: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(tensor.detach().to_dense().cpu().numpy(), dtype=dtype)


class Readable(nn.Parameter):
    """A parameter that ``np.asarray`` copies, though it carries a gradient."""

    __array__ = _as_array  # type: ignore[assignment]


class Derived(Tensor):
    """Values built from a parameter. Gradients reach it, but edits could not, so they raise."""

    plain: Tensor
    advice: str
    __array__ = _as_array  # type: ignore[assignment]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = next(iter([*args, *kwargs.values()]), None)
        in_place = name in ("__setitem__", "__set__") or (name[-1:] == "_" != name[-2:-1])
        target = first if in_place and name != "requires_grad_" else kwargs.get("out")
        if isinstance(target, Derived):
            raise ValueError(target.advice)
        result = func(*_plain(args), **{key: _plain(value) for key, value in kwargs.items()})
        if isinstance(first, Derived) and isinstance(result, Tensor):
            # An edit of a slice, or of .data, is an edit of the whole.
            whole = first.plain if first.plain._base is None else first.plain._base
            if result._base is whole or name == "__get__":
                return _wrapped(result, first.advice)
        return result


def derived(values: Tensor, name: str, parameter: str) -> Tensor:
    """``values`` as the attribute ``name``, which is built from ``parameter``."""
    return _wrapped(
        values,
        f".{name} is built afresh from the parameter .{parameter}, so an edit would be lost; edit "
        f".{parameter} under torch.no_grad(), or build a new model from .{name}.detach().clone()",
    )


def _wrapped(values: Tensor, advice: str) -> Tensor:
    # The shell holds no values of its own: every function is passed on to the plain tensor.
    shell = values.values() if values.is_sparse else values
    result = shell.as_subclass(Derived)
    result.plain, result.advice = values, advice
    return result


def _plain(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    return value.plain if isinstance(value, Derived) else value
