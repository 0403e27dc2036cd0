"""Numbers and users' names, as they should appear in a sentence."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal


def count(number: int, noun: str) -> str:
    """A number with its noun.

    >>> count(1, "row"), count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """A rough length of time.

    >>> duration(600), duration(20_000), duration(1e6)
    ('10 minutes', '6 hours', '12 days')
    """
    units = (("day", 86_400), ("hour", 3600), ("minute", 60))
    unit, length = next((pair for pair in units if seconds >= 2 * pair[1]), ("second", 1))
    return count(round(seconds / length), unit)


def apart(first: float, second: float, digits: int = 3) -> tuple[str, str]:
    """Two numbers with enough digits to tell them apart.

    >>> apart(0.52, 0.4512), apart(0.050_04, 0.05)
    (('0.52', '0.451'), ('0.05004', '0.05'))
    >>> apart(math.nan, math.nan)
    ('nan', 'nan')
    """
    while abs(first - second) > 0 and f"{first:.{digits}g}" == f"{second:.{digits}g}":
        digits += 1
    return _figure(first, digits), _figure(second, digits)


def rounded(bound: float, *, up: bool, digits: int = 2) -> str:
    """A bound, rounded in the direction that keeps it true.

    >>> rounded(1 / 300, up=True), rounded(0.0199, up=False), rounded(0.001, up=True)
    ('0.0034', '0.019', '0.001')
    """
    context = Context(digits, rounding=ROUND_CEILING if up else ROUND_FLOOR)
    # Seven digits drop the noise of float32, which would otherwise round 0.001 up to 0.0011.
    return _figure(float(context.plus(Decimal(f"{bound:.7g}"))), digits)


def printable(text: str) -> str:
    r"""Text with its control characters spelt out, so that a terminal only shows them.

    >>> print(printable("two\nlines"))
    two\nlines
    """
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _figure(value: float, digits: int) -> str:
    whole = math.isfinite(value) and 10**digits <= abs(value) + 0.5 < 1e9
    return f"{value:,.0f}" if whole else f"{value:.{digits}g}"
