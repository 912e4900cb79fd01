"""Gaussian elimination with partial pivoting on a narrow band, where LAPACK's BLAS calls dominate its time.

Reference: Golub and Van Loan (2013), Matrix Computations, 4th edition, section 4.3.
"""

import numpy as np

from l1forms.linalg.factorization import BandedLU
from l1forms.utils.jit import jit_exact_no_alloc
from l1forms.utils.typing import Array


class NarrowBandedLU(BandedLU):
    """A `BandedLU` of a real matrix, for one right-hand side at a time."""

    def __init__(self, bands: Array, lower_width: int, upper_width: int) -> None:
        self._widths = (lower_width, upper_width)
        self._bands = bands
        self._swaps = np.empty(bands.shape[1], np.uintp)
        self.is_singular = not _factorize_band(bands.T, lower_width, self._swaps)

    def solve(self, rhs: Array) -> Array:
        solution = rhs.astype(float)
        _solve_band(self._bands.T, self._widths[0], self._swaps, solution)
        return solution


@jit_exact_no_alloc
def _factorize_band(columns: Array, lower_width: int, swaps: Array) -> bool:
    """Overwrite `columns` by L and U. Step j swaps rows j and j + swaps[j]. Return False for a zero pivot."""
    size = len(columns)
    diagonal = np.uintp(columns.shape[1] - 1 - lower_width)
    is_regular = True
    for j in range(size):
        column = columns[j]
        row_count = np.uintp(min(lower_width + 1, size - j))
        swap: int | np.uintp = np.uintp(0)
        for i in range(np.uintp(1), row_count):
            if abs(column[diagonal + i]) > abs(column[diagonal + swap]):
                swap = i
        swaps[j] = swap
        pivot = column[diagonal + swap]
        if pivot == 0:
            is_regular = False
            continue
        column[diagonal + swap] = column[diagonal]
        column[diagonal] = pivot
        inverse_pivot = 1 / pivot
        for i in range(np.uintp(1), row_count):
            column[diagonal + i] *= inverse_pivot
        for offset in range(np.uintp(1), np.uintp(min(columns.shape[1] - lower_width, size - j))):
            target = columns[np.uintp(j) + offset]
            row = diagonal - offset
            entry = target[row + swap]
            target[row + swap] = target[row]
            target[row] = entry
            if entry != 0:
                for i in range(np.uintp(1), row_count):
                    target[row + i] -= entry * column[diagonal + i]
    return is_regular


@jit_exact_no_alloc
def _solve_band(columns: Array, lower_width: int, swaps: Array, vector: Array) -> None:
    """Overwrite `vector` by the solution, with forward and back substitution."""
    size = np.uintp(len(columns))
    diagonal = np.uintp(columns.shape[1] - 1 - lower_width)
    one = np.uintp(1)
    for j in range(size):
        entry = vector[j + swaps[j]]
        vector[j + swaps[j]] = vector[j]
        vector[j] = entry
        for i in range(one, min(np.uintp(lower_width + 1), size - j)):
            vector[j + i] -= entry * columns[j, diagonal + i]
    for count in range(size):
        k = size - one - count
        entry = vector[k] / columns[k, diagonal]
        vector[k] = entry
        for i in range(one, (diagonal if diagonal < k else k) + one):
            vector[k - i] -= entry * columns[k, diagonal - i]
