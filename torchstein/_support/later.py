"""Values that are worked out when they are first asked for."""

from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

Value = TypeVar("Value")


class Later(Generic[Value]):
    """It lets go of its function once that has run. A pickle holds only the value.

    >>> import pickle
    >>> pickle.loads(pickle.dumps(Later(lambda: 6 * 7))).get()
    42
    """

    def __init__(self, function: Callable[[], Value] | None, value: Any = None) -> None:
        self.function, self.value = function, value

    def get(self) -> Value:
        """The value."""
        if function := self.function:
            self.value, self.function = function(), None
        return self.value

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, self.get())


#: What was not computed.
NOTHING: Later[Any] = Later(None)
