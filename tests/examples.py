"""Run a page's Python blocks, and check or rewrite the text blocks that follow them."""

import io
import re
from contextlib import redirect_stdout
from decimal import Decimal

from torchstein.files.atomic import atomic_write

EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```$(?:\n+^```text\n(?P<shown>.*?)^```$)?", re.MULTILINE | re.DOTALL
)
NUMBER = re.compile(r"(-?\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?)")
TOLERANCE = Decimal("0.05")


def run(page):
    """Each example's match and output. A traceback gives the page's own line numbers."""
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for example in EXAMPLE.finditer(text):
        padding = "\n" * text.count("\n", 0, example.start("code"))
        with redirect_stdout(io.StringIO()) as printed:
            exec(compile(padding + example["code"], str(page), "exec"), namespace)
        yield example, "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())


def agree(shown, printed):
    """Whether the words are the same, and the numbers as close as another processor leaves them."""
    first, second = (NUMBER.split(" ".join(text.split())) for text in (shown, printed))
    return first[::2] == second[::2] and all(map(_close, first[1::2], second[1::2]))


def _close(shown, printed):
    a, b = (Decimal(number.replace(",", "")) for number in (shown, printed))
    exponent = min(a.as_tuple().exponent, b.as_tuple().exponent)
    # Small whole numbers are counts and labels, which rounding does not move.
    last_digit = Decimal(10) ** exponent if exponent else 0
    return abs(a - b) <= max(last_digit, TOLERANCE * abs(a))


def check(page):
    """Raise if a text block does not show what its example prints."""
    stale = [
        f"{page}:{example.string.count(chr(10), 0, example.start('shown'))} shows\n"
        f"{example['shown']}but its example prints\n{printed}"
        for example, printed in run(page)
        if example["shown"] is not None and not agree(example["shown"], printed)
    ]
    if stale:
        raise AssertionError("\n".join([*stale, "pytest tests/test_docs.py --rewrite updates it."]))


def rewrite(page):
    """Put what each example prints into the text block that follows it."""
    text = page.read_text(encoding="utf-8")
    for example, printed in reversed(list(run(page))):
        if example["shown"] is not None:
            text = text[: example.start("shown")] + printed + text[example.end("shown") :]
    with atomic_write(page) as file:
        file.write(text.encode())
