"""The one decorator of compiled loops, and their cache on disk.

Numba's own cache checks only the file that defines a loop, and fails where it cannot write. This
one is keyed by all the sources that are compiled in. It subclasses numba's internals, which is
one reason for the upper bound on numba's version.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, registry
from numba.misc.appdirs import user_cache_dir


def compiled(
    loop: Callable[..., Any] | None = None, *, reorder: bool = False, inline: bool = False
) -> Any:
    """Compile a loop on its first call. It releases the GIL, and divides by zero as NumPy does.

    Args:
        loop: The function.
        reorder: Let sums and products be reordered, so that they can fill vector lanes.
        inline: Copy the loop into its callers, which spares them counting references to arrays.
    """
    if loop is None:
        return partial(compiled, reorder=reorder, inline=inline)
    options = {
        "nopython": True,
        "nogil": True,
        "error_model": "numpy",
        "fastmath": {"contract", "reassoc"} if reorder else {"contract"},
        "inline": "always" if inline else "never",
    }
    dispatcher: Any = _Loop(loop, targetoptions=options)
    with suppress(OSError):  # A frozen program has no sources.
        dispatcher._cache = _Cache(loop)
    return dispatcher


class _Loop(registry.CPUDispatcher):
    def __call__(self, *arguments: Any) -> Any:
        try:
            return super().__call__(*arguments)
        except SystemError as error:
            # Numba wraps a Ctrl-C that comes while it hands back a tuple of arrays.
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:
                cause = cause.__cause__
            raise cause from None


@cache
def _digest(module: str) -> str:
    """A hash of a module's source, and of every module of this folder that it imports from."""
    source = inspect.getsource(sys.modules[module])
    imported = re.findall(rf"^from ({re.escape(__package__)}\.\w+) import", source, re.MULTILINE)
    parts = (numba.__version__, source, *map(_digest, imported))
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


class _Locator(caching._CacheLocator):
    """One folder for each state of the sources, which all copies of the package share."""

    def __init__(self, loop: Callable[..., Any]) -> None:
        self._py_file, self.digest = loop.__code__.co_filename, _digest(loop.__module__)

    @classmethod
    def from_function(cls, py_func: Callable[..., Any], py_file: str) -> "_Locator":
        return cls(py_func)

    def get_cache_path(self) -> str:
        root = numba.config.CACHE_DIR or user_cache_dir("numba", False)  # type: ignore[attr-defined]
        return str(Path(root, "torchstein", self.digest))

    def get_source_stamp(self) -> str:
        return self.digest

    def get_disambiguator(self) -> str:
        return "loop"


class _Storage(caching.CompileResultCacheImpl):
    _locator_classes: Any = (_Locator,)


class _Cache(caching.FunctionCache):
    _impl_class: Any = _Storage

    def _guard_against_spurious_io_errors(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """A folder that cannot be read or written costs only the time to compile."""
        return suppress(OSError)
