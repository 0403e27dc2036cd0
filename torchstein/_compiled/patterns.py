"""The top eigenvalue of every draw's scores, with one small matrix in the cache at a time."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from torchstein._compiled.compiler import compiled
from torchstein._compiled.threads import in_threads


def top_eigenvalues(
    places: Tensor, parts: Tensor, slots: Tensor, steps: int, bulk: float
) -> Tensor:
    """(draws,), as in ``general_eigenvalues``."""
    side, values = int(places.max()) + 1, np.empty(len(slots), float32)
    width = -(-side // 4) * 4
    rows, columns = places.numpy().T
    cells = np.stack([rows * width + columns, columns * width + rows]).astype(np.uint32)
    arguments = (
        parts.numpy(),
        slots.contiguous().numpy(),
        cells,
        side,
        width,
        steps,
        float32(bulk),
    )
    in_threads(_top_eigenvalues, len(slots), 4 * len(slots) * side**2, *arguments, values)
    return torch.from_numpy(values)


@compiled(reorder=True)
def _top_eigenvalues(
    start: int,
    stop: int,
    parts: np.ndarray,
    slots: np.ndarray,
    cells: np.ndarray,
    side: int,
    width: int,
    steps: int,
    bulk: float,
    values: np.ndarray,
) -> None:
    total, flat = np.empty(parts.shape[1], float32), np.zeros(width * width, float32)
    matrix = flat.reshape(width, width)
    before, vector, image = (
        np.empty(width, float32),
        np.empty(width, float32),
        np.empty(width, float32),
    )
    for draw in range(start, stop):
        _add_up(parts, slots[draw], total)
        for probe in range(len(total)):
            flat[cells[0, probe]] = flat[cells[1, probe]] = total[probe]
        image[:] = 0
        for row in range(side):
            for column in range(width):
                image[column] += matrix[row, column] * matrix[row, column]
        edge, longest = bulk * np.sqrt(image.sum() / float32(side)) + float32(1e-12), image.argmax()
        for k in range(width):
            before[k], vector[k] = k == longest, matrix[longest, k] / edge
        gain = float32(2) / edge
        for _ in range(steps - 1):
            _multiply(matrix, vector, image)
            for k in range(width):
                before[k], vector[k] = vector[k], gain * image[k] - before[k]
        _multiply(matrix, vector, image)
        above = below = float32(0)
        for k in range(width):
            above, below = above + image[k] * image[k], below + vector[k] * vector[k]
        values[draw] = np.sqrt(above) / (np.sqrt(below) + 1e-12)


@compiled(reorder=True, inline=True)
def _add_up(parts: np.ndarray, slots: np.ndarray, total: np.ndarray) -> None:
    total[:] = 0
    whole = len(slots) // 4 * 4
    for k in range(0, whole, 4):
        a, b, c, d = slots[k], slots[k + 1], slots[k + 2], slots[k + 3]
        for probe in range(len(total)):
            total[probe] += parts[a, probe] + parts[b, probe] + parts[c, probe] + parts[d, probe]
    for k in range(whole, len(slots)):
        a = slots[k]
        for probe in range(len(total)):
            total[probe] += parts[a, probe]


@compiled(reorder=True, inline=True)
def _multiply(matrix: np.ndarray, vector: np.ndarray, image: np.ndarray) -> None:
    for k in range(0, len(matrix), 4):
        a = b = c = d = float32(0)
        for column in range(len(vector)):
            value = vector[column]
            a, b = a + matrix[k, column] * value, b + matrix[k + 1, column] * value
            c, d = c + matrix[k + 2, column] * value, d + matrix[k + 3, column] * value
        image[k], image[k + 1], image[k + 2], image[k + 3] = a, b, c, d
