"""What a copy of a metric or callback watches."""

import copy
from typing import Any, Generic, Self, TypeVar

from torch import nn

Value = TypeVar("Value")


class Watching(Generic[Value]):
    """A value that refers to a model which it does not own.

    A deep copy watches the same model, as after ``MetricCollection.clone``. If that copy took in
    the model too, as that of a whole LightningModule does, it watches the new one. The model may
    be reached later than this object, so the choice waits for the first use.
    """

    def __init__(self, value: Value, model: nn.Module) -> None:
        self._value, self._model = value, model
        self._memo: dict[int, Any] = {}

    @property
    def value(self) -> Value:
        """The value, which refers to the right model."""
        if memo := self._memo:
            owners = (getattr(part, "__self__", None) for part in vars(self._model).values())
            if any(id(part) in memo for part in (*self._model.modules(), *filter(None, owners))):
                self._value, self._model = copy.deepcopy((self._value, self._model), memo)
            self._memo = {}
        return self._value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        value = self.value
        twin = type(self)(copy.deepcopy(value, {id(self._model): self._model}), self._model)
        twin._memo = memo
        return twin

    def __reduce__(self) -> tuple[type[Self], tuple[Value, nn.Module]]:
        return type(self), (self.value, self._model)
