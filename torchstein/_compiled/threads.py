"""Spreading a compiled loop over torch's number of threads.

Torch's idle OpenMP threads spin for milliseconds and hold their cores, so a second pool would gain
nothing in a short call. The work therefore goes to those very threads where they can be reached.
Elsewhere, and after a fork, which they do not survive, it goes to threads that live for one call.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import torch

# Waking a thread costs about as much as this many simple operations.
_WORK_PER_THREAD = 400_000

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_in_team = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_process = os.getpid()


def in_threads(kernel: Callable[..., None], n_items: int, work: float, *arguments: Any) -> None:
    """Call ``kernel(start, stop, *arguments)`` on ranges that together cover ``range(n_items)``.

    ``kernel`` must release the GIL, and ``work`` is roughly its total count of operations.
    """
    n_threads = min(torch.get_num_threads(), n_items, int(work // _WORK_PER_THREAD))
    if n_threads < 2:
        kernel(0, n_items, *arguments)
        return
    spans = iter(list(pairwise(n_items * k // n_threads for k in range(n_threads + 1))))
    errors: list[BaseException] = []

    def take_spans() -> Iterator[None]:
        try:
            yield
            for span in spans:
                kernel(*span, *arguments)
        except BaseException as error:  # An exception cannot cross the C library.
            errors.append(error)

    # Ctrl-C is raised at the next bytecode, which in a plain callback comes before its ``try``.
    # So each worker is a generator that waits inside its ``try``, and C functions resume it.
    workers = [take_spans() for _ in range(torch.get_num_threads())]
    for worker in workers:
        next(worker)
    resume_one = partial(next, map(next, workers))
    if _run_in_team and os.getpid() == _process:
        _run_in_team(_Task(resume_one), None, len(workers), 0)
    else:
        with ThreadPoolExecutor(n_threads) as pool:
            pool.map(resume_one, range(n_threads))
    if errors:
        raise errors[0]
