"""Whether observed statistics lie on the edge of what graphs can have, where no estimate exists."""

import numpy as np

_ROUNDING = 1e-7


def outward(moves: np.ndarray) -> np.ndarray | None:
    """A direction δ in which none of the (moves, terms) goes forward and some go back, or None.

    The likelihood then rises along δ for ever. The linear programme takes in only
    the moves that refute its answers, since there can be millions.

    >>> outward(np.array([[1.0, 0.0], [-1.0, 0.0], [1.0, 1.0]])).round() + 0
    array([ 0., -1.])
    """
    from scipy.optimize import linprog

    total, binding = moves.sum(0), moves[:0]
    while True:
        limits = np.zeros(len(binding))
        direction = linprog(total, A_ub=binding, b_ub=limits, bounds=(-1, 1)).x
        gains = moves @ direction
        if gains.max() <= 10 * _ROUNDING * abs(gains).max():
            return direction if gains.min() < -_ROUNDING else None
        if gains.sum() > -_ROUNDING:
            return None
        binding = np.vstack([binding, moves[gains.argmax()]])
