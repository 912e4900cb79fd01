"""The shifted systems (K + s I) x = r of a symmetric matrix K, from one reduction K = Q T Q'.

T is tridiagonal, so each shift costs O(n) besides the products with Q. The reduction takes about a third of
the time of an eigendecomposition.
"""

import numpy as np
from scipy.linalg import lapack

from l1forms.utils.typing import Array

BLOCK_SIZE = 64  # LAPACK's blocked algorithms need a workspace of this many columns


class TridiagonalForm:
    """T and the Householder reflectors of Q. K must have at least two rows, and is overwritten."""

    def __init__(self, K: Array) -> None:
        reduced, self._diagonal, self._off_diagonal, self._scales, _ = lapack.dsytrd(
            K.T, lower=True, lwork=BLOCK_SIZE * len(K), overwrite_a=True
        )
        self._reflectors = np.asfortranarray(reduced[1:, :-1])

    def compute_eigenvalues(self) -> Array:
        return lapack.dsterf(self._diagonal, self._off_diagonal)[0]

    def solve_shifted(self, rhs: Array, shifts: Array) -> Array:
        """Solve for each column of `rhs` with its entry of `shifts`, as one block diagonal system."""
        rotated = np.broadcast_to(self._apply_reflectors(rhs, "T"), (len(rhs), len(shifts)))
        off_diagonal = np.tile(np.append(self._off_diagonal, 0.0), len(shifts))[:-1]
        diagonal = (self._diagonal + shifts[:, None]).ravel()
        *_, solution, status = lapack.dgtsv(off_diagonal, diagonal, off_diagonal, rotated.T.ravel())
        solution = np.full(len(diagonal), np.nan) if status else solution
        return self._apply_reflectors(solution.reshape(len(shifts), -1).T, "N")

    def _apply_reflectors(self, columns: Array, transpose: str) -> Array:
        """Return Q `columns` if `transpose` is "N", and Q' `columns` if it is "T"."""
        workspace_size = BLOCK_SIZE * (columns.shape[1] + BLOCK_SIZE + 1)
        product = lapack.dormqr("L", transpose, self._reflectors, self._scales, columns[1:], workspace_size)[
            0
        ]
        return np.concatenate([columns[:1], product])
