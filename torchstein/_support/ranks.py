"""The processes that work on one test. A process on its own is a group of one."""

from typing import Any, TypeVar

from torch import Tensor
from torch import distributed as dist

Value = TypeVar("Value")


class Ranks:
    """The default group of ``torch.distributed``. Every rank must make the same calls in turn.

    Args:
        distributed: Whether to join the group. None joins it if there is one.
    """

    def __init__(self, distributed: bool | None = False) -> None:
        if distributed not in (None, True, False):
            raise ValueError(f"distributed must be True or False, not {distributed!r}")
        started = dist.is_available() and dist.is_initialized()
        if distributed and not started:
            raise ValueError(
                "distributed=True needs a process group: start the program with torchrun, and "
                "call torch.distributed.init_process_group first"
            )
        joined = started and (distributed is None or distributed)
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks. It may overwrite ``values``."""
        if self.size > 1:
            dist.all_reduce(values := values.contiguous())
        return values

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, which should be small and on the host."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def share(self, value: Any, source: int) -> Any:
        """The value that the rank ``source`` gave."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]


ALONE = Ranks()
