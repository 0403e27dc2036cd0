"""Are the rows of a stream like those a fixed distance before them, as the states of chains are?

A test suite must not be refused by chance, so one answer here is a bound that holds at any size.
"""

import math

import torch
from torch import Tensor

from torchstein._support.limits import rows_per_piece
from torchstein.data.dependence import Views, autocorrelations

MOST_ROWS = 2**14
#: Fewer rows than this cannot show that they come from a chain.
FEWEST_ROWS = 32


class Succession:
    """The last rows of a stream, in their order.

    Attributes:
        bound: A p-value for "the rows are independent and share one law". It only falls, and
            ever reaches α with chance at most α.
    """

    def __init__(self) -> None:
        self.recent: Tensor | None = None
        self.n_rows = self.n_checks = 0
        self.due, self.bound = FEWEST_ROWS, 1.0

    def update(self, codes: Tensor) -> None:
        """Add rows. Checks fall due at sizes that are fixed in advance, and the last is made."""
        room = max(FEWEST_ROWS, min(MOST_ROWS, rows_per_piece(codes.shape[1])))
        rows = codes if self.recent is None else torch.cat([self.recent, codes])
        self.n_rows, self.recent, end = self.n_rows + len(codes), rows[-room:].clone(), 0
        while self.due <= self.n_rows:
            end, self.n_checks = len(rows) - (self.n_rows - self.due), self.n_checks + 1
            self.due += min(self.due // 2, room // 2)
        if end:
            views = _views(rows[:end][-room:])
            least = min(_bound(values, _likest(values)[0]) for values in views)
            self.bound = min(self.bound, least * len(views) / float(_share(self.n_checks)))

    def suspicion(self) -> float:
        """A rough p-value for the last rows, which needs far fewer of them than ``bound``."""
        views = [] if self.recent is None else _views(self.recent)
        return min([1.0, *(len(views) * _likest(values)[1] for values in views)])


def _views(codes: Tensor) -> list[Tensor]:
    views = Views(codes)
    values = views.of(codes)
    values -= values.mean(0)
    return [values[:, part] for part in views.parts if values[:, part].numel()]


def _share(number: int | Tensor) -> float | Tensor:
    """The shares of the numbers from 1 up add up to 1."""
    return 1 / (number * (number + 1))


def _likest(values: Tensor) -> tuple[int, float]:
    """The lag at which centred rows agree most, and a normal p-value that allows for the choice."""
    n, lengths = len(values), values.square().sum(1).double()
    spread = float((values.T @ values).double().square().sum() - lengths.square().sum())
    if n < 4 or spread <= 0:
        return 1, 1.0
    lags = torch.arange(1, n * 3 // 4, device=values.device)
    # Centring makes two rows disagree by 1 / (n − 1) in a random order.
    excess = lengths.sum() * (autocorrelations(values)[lags] + (n - lags) / (n * (n - 1)))
    scores = excess / ((n - lags) * spread / (n * (n - 1))).sqrt()
    least, place = (torch.special.log_ndtr(-scores) - torch.as_tensor(_share(lags)).log()).min(0)
    return int(lags[place]), float(least.exp())


def _bound(values: Tensor, lag: int) -> float:
    """Swap two rows that each follow another at ``lag``, and see whether the agreement falls.

    Given the rows that they follow, each such fall has a random sign. So their sum exceeds z times
    the root of their squares with chance at most exp(−z² / 2), by Hoeffding's inequality.
    """
    places = torch.arange(len(values), device=values.device)
    later = places[places // lag % 2 == 1]
    first, second = later[: len(later) // 2 * 2].view(2, -1)
    falls = (values[first] - values[second]) * (values[first - lag] - values[second - lag])
    falls = falls.sum(1).double()
    score = float(falls.sum().relu() / (falls.norm() + 1e-30))
    return math.exp(-(score**2) / 2) / float(_share(lag))
