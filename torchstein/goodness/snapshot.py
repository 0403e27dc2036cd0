"""A model as it was at one moment of training, which can be used after it has moved on."""

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torchstein._support.randomness import make_generator
from torchstein.model import Model

N_WITNESSES = 4


class Slot(NamedTuple):
    """Where a module keeps a tensor, a copy of it, and whether the module is part of the model."""

    table: dict[str, Any]
    name: str
    kept: Tensor
    own: bool


def unwrapped(model: Any) -> Model:
    """The model without parallel or compiled wrappers, whose calls may wait for other ranks."""
    model = _inner(model)
    if not isinstance(model, Model):
        hint = "; wrap a network in EnergyModel" if isinstance(model, nn.Module) else ""
        raise ValueError(f"model must be a torchstein Model, not {type(model).__name__}{hint}")
    if all(_inner(child) is child for child in model.children()):
        return model
    bare = copy.copy(model)
    bare._modules = {name: _inner(child) for name, child in model._modules.items()}
    return bare


def _inner(module: Any) -> Any:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return _inner(module.module)
    return _inner(module._orig_mod) if hasattr(module, "_orig_mod") else module


class Snapshot:
    """A copy of a model's parameters and buffers.

    A model that is defined by a function can reach tensors that it does not own. The modules that
    the function calls are copied too, and its values on a few fixed rows show any other change.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.witnesses = model, None
        functions = [value for value in vars(model).values() if callable(value)]
        reached = [model, *(getattr(function, "__self__", None) for function in functions)]
        if model.tabular() and (functions or not list(model.parameters())):
            thread = threading.get_ident()

            def note(module: nn.Module, _: Any) -> None:
                if threading.get_ident() == thread:
                    reached.append(module)

            generator = make_generator(0, "witnesses", model.device)
            self.witnesses = Model.initial_codes(model, N_WITNESSES, generator)
            with register_module_forward_pre_hook(note):
                self.densities = model.log_density(self.witnesses)
        modules = nn.ModuleList(part for part in reached if isinstance(part, nn.Module))
        copies = {value: _copied(value) for value in chain(modules.parameters(), modules.buffers())}
        own = set(model.modules())
        self.slots = [
            Slot(table, name, copies[value], module in own)
            for module in modules.modules()
            for table in (module._parameters, module._buffers)
            for name, value in table.items()
            if value is not None
        ]

    def is_current(self) -> bool:
        """Whether the model is still as it was."""
        if not all(_same(slot.table[slot.name], slot.kept) for slot in self.slots if slot.own):
            return False
        if self.witnesses is None:
            return True
        now = self.model.log_density(self.witnesses)
        return torch.allclose(now, self.densities, rtol=1e-6, atol=1e-6, equal_nan=True)

    @contextmanager
    def restored(self) -> Iterator[None]:
        """The model as it was. Its present tensors are set aside, and never written to."""
        slots = [] if self.is_current() else self.slots
        present = [slot.table[slot.name] for slot in slots]
        try:
            for slot in slots:
                slot.table[slot.name] = slot.kept
            if slots and not self.is_current():
                raise ValueError(
                    "the model has changed since its rows were given, in tensors that belong to no "
                    "module and so could not be kept; call compute() before the optimiser steps"
                )
            yield
        finally:
            for slot, value in zip(slots, present, strict=True):
                slot.table[slot.name] = value


def _copied(value: Tensor) -> Tensor:
    kept = value.detach().clone()
    return nn.Parameter(kept, value.requires_grad) if isinstance(value, nn.Parameter) else kept


def _same(value: Tensor, kept: Tensor) -> bool:
    if (value.dtype, value.device) != (kept.dtype, kept.device):
        return False
    return value.layout != torch.strided or torch.equal(value, kept)
