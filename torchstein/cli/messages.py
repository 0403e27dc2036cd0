"""What a command prints: its result, and its errors as one line that speaks of flags."""

import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import typer

from torchstein._support.wording import printable
from torchstein.cli.options import Fitting, Reading

BAD_INPUT = 2

_KEYWORDS = [field.name for group in (Reading, Fitting) for field in fields(group)]
_KEYWORDS += ["n_resamples", "refit", "independent", "statistic", "sweeps", "n_folds"]
_KEYWORDS += ["lipschitz", "n_samples", "confidence", "tempering", "max_sweeps", "tolerance"]
# The first two branches pass over quoted text, which is the user's own.
_KEYWORD = re.compile(
    rf"""(?<!\w)'[^']*'|"[^"]*"|\b({"|".join(_KEYWORDS)})="""
    r"(True\b|False\b|\[[^]]*\]|(?=([^\s,;.)])?))"
)


def show(result: Any, as_json: bool) -> None:
    """Print a result in words, or as its ``to_dict()``."""
    typer.echo(json.dumps(result.to_dict(), allow_nan=False) if as_json else str(result))


def tell(message: str) -> None:
    """Print a remark that is no part of the result."""
    typer.echo(printable(message), err=True)


def with_flags(message: str) -> str:
    """The library's message, with flags in place of keyword arguments.

    >>> with_flags("give site_axis=, or refit=False, or sweeps=10 for 'header=1'")
    "give --site-axis, or --no-refit, or --sweeps 10 for 'header=1'"
    >>> with_flags("give missing=[-9, 99]")
    'give --missing -9,99'
    """

    def flag(match: re.Match[str]) -> str:
        keyword, whole, start = match.groups()
        if keyword is None:
            return match[0]
        name = ("--no-" if whole == "False" else "--") + keyword.replace("_", "-")
        if whole.startswith("["):
            return f"{name} {whole[1:-1].replace(', ', ',')}"
        return name + (" " if start else "")

    return _KEYWORD.sub(flag, message)


@contextmanager
def plain_errors() -> Iterator[None]:
    """End with one message and status 2 on bad input. Any other error is a bug, and shows so."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: tell(
            f"Warning: {with_flags(str(message))}"
        )
        try:
            yield
        except BrokenPipeError:
            raise
        except (OSError, ValueError, MemoryError, ModuleNotFoundError) as error:
            tell(f"Error: {_explain(error)}")
            raise typer.Exit(BAD_INPUT) from None


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError):
        return "there is not enough memory; use fewer rows or columns"
    return with_flags(" ".join(str(error).splitlines()))
