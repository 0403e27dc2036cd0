"""A model as it was at one moment of training, which can be used after it has moved on."""

import copy
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from torchstein._support.randomness import make_generator
from torchstein.model import Model
from torchstein.sampling.vetting import checked_model

N_WITNESSES = 4


def unwrapped(model: Any) -> Model:
    """The model without parallel or compiled wrappers, whose calls may wait for other ranks."""
    model = checked_model(_inner(model))
    if all(_inner(child) is child for child in model.children()):
        return model
    # Only the tables of children, parameters and buffers are new, and all that they hold is shared.
    shared = [value for value in vars(model).values() if not isinstance(value, dict)]
    memo = {id(value): value for value in (*shared, *_tensors(model).values())}
    return copy.deepcopy(model, memo | {id(child): _inner(child) for child in model.children()})


def _inner(module: Any) -> Any:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _inner(module.module)
    return _inner(module._orig_mod) if hasattr(module, "_orig_mod") else module


class Snapshot:
    """A copy of a model's parameters and buffers.

    A model that is defined by a function can reach tensors that it does not own. Those that the
    function reads are copied too, and its values on a few fixed rows show any other change.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.witnesses = model, None
        own = _tensors(model)
        self.kept = {name: value.detach().clone() for name, value in own.items()}
        self.outside: list[tuple[Tensor, Tensor]] = []
        if model.tabular() and (
            any(map(callable, vars(model).values())) or not list(model.parameters())
        ):
            generator = make_generator(0, "witnesses", model.device)
            self.witnesses = Model.initial_codes(model, N_WITNESSES, generator)
            self.densities = model.log_density(self.witnesses)
            read = _tensors_read(model, self.witnesses)
            self.outside = [(value, value.detach().clone()) for value in read - set(own.values())]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy of a function reads the very same tensors, and what is kept never changes.
        twin = copy.copy(self)
        twin.model = copy.deepcopy(self.model, memo)
        return twin

    def is_current(self) -> bool:
        """Whether the model is still as it was."""
        if not all(_same(*pair) for pair in self._own()):
            return False
        if self.witnesses is None:
            return True
        now = self.model.log_density(self.witnesses)
        return torch.allclose(now, self.densities, rtol=1e-6, atol=1e-6, equal_nan=True)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The model as it was. Its present values are set aside, and never written to."""
        changed = [pair for pair in (*self._own(), *self.outside) if not _same(*pair)]
        present = [(value, value.data) for value, _ in changed]
        try:
            for value, kept in changed:
                value.data = kept
            if not self.is_current():
                raise ValueError(
                    "the model has changed since its rows were given, in something that could not "
                    "be kept, such as a Python number; call compute() before the optimiser steps"
                )
            yield
        finally:
            for value, data in present:
                value.data = data

    def _own(self) -> list[tuple[Tensor, Tensor]]:
        """Tensors are found by name, since a module may have been given new ones."""
        own = _tensors(self.model)
        return [(own[name], kept) for name, kept in self.kept.items() if name in own]


class _Reads(TorchFunctionMode):
    """The tensors that this thread has passed to torch, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for argument in (*args, *(kwargs or {}).values()):
            for value in argument if isinstance(argument, list | tuple) else [argument]:
                if isinstance(value, Tensor):
                    self.alive[id(value)] = value
        return func(*args, **kwargs or {})


def _tensors_read(model: Model, codes: Tensor) -> set[Tensor]:
    """The tensors that ``log_density`` reads, and that outlive the call."""

    def read(stance: AbstractContextManager[Any]) -> set[Tensor]:
        with stance, _Reads() as reads:
            model.log_density(codes)
        return set(reads.alive.values())

    # The compiler takes seconds to load, and until it has, nothing is compiled.
    if "torch._dynamo" not in sys.modules:
        return read(nullcontext())
    return torch.compiler.disable(lambda: read(torch.compiler.set_stance("force_eager")))()


def _tensors(model: Model) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _same(value: Tensor, kept: Tensor) -> bool:
    if (value.dtype, value.device, value.shape) != (kept.dtype, kept.device, kept.shape):
        return False
    if value.layout != torch.strided:
        return not (value.to_sparse_coo() - kept.to_sparse_coo()).coalesce().values().any()
    return torch.equal(value, kept) or torch.allclose(value, kept, 0, 0, equal_nan=True)
