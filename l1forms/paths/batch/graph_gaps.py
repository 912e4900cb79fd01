"""The tie rule for missing points of a graph or a trend that share rows of D.

Given optimal duals u, the minimizers keep each row with |u| < lam at zero, and each other row on the side of
its dual's sign s. The missing points joined by rows of the first kind form clusters. With z the changes of
the clusters that no such row joins to an observed point, the rule solves

    minimize ||v||²  subject to  v = r + A z,  s v >= 0.

The method of multipliers takes semismooth Newton steps on ||v||² + ||max(mu - rho s v, 0)||² / rho, and
replaces mu by max(mu - rho s v, 0) whenever they have converged. A trend has no clusters: z has every
missing point, and the rows of the first kind are equality constraints.
"""

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph

from l1forms.linalg.basis import ClusterBasis
from l1forms.linalg.factorization import factorize_square_sparse
from l1forms.utils.typing import Array, Matrix

MAX_STEPS = 60
PENALTY = 1e8  # rho


def find_free_clusters(rows: Matrix) -> ClusterBasis:
    """Return the null space of graph `rows`, in CSR form, that are restricted to the missing points."""
    point_count = rows.shape[1]
    has_entries = np.diff(rows.indptr) > 0
    first = rows.indices[rows.indptr[:-1][has_entries]]
    last = rows.indices[rows.indptr[1:][has_entries] - 1]
    adjacency = sp.csr_array((np.ones(len(first)), (first, last)), (point_count, point_count))
    component_count, labels = csgraph.connected_components(adjacency, directed=False)
    is_free = np.ones(component_count, bool)
    is_free[labels[first[first == last]]] = False
    free_count = int(is_free.sum())
    return ClusterBasis(np.where(is_free, is_free.cumsum() - 1, free_count)[labels], free_count)


def compute_gap_changes(columns: Matrix, rows: Array, signs: Array, tolerance: float) -> Array | None:
    """Return the change of each missing point, or None if the steps do not reach `tolerance`.

    `columns` are those of D for the missing points, in CSR form. `rows` is D b, and `signs` is 0 for a row
    with |u| < lam. Every connected set of missing points must have an edge to another node.
    """
    clusters = find_free_clusters(columns[signs == 0])
    if not clusters.shape[1]:
        return np.zeros(columns.shape[1])
    changes = minimize_row_squares(columns @ clusters.matrix, rows, signs, tolerance)
    return None if changes is None else clusters.matvec(changes)


def minimize_row_squares(A: Matrix, rows: Array, signs: Array, tolerance: float) -> Array | None:
    """Return z for r = `rows` and a CSR `A` of full column rank, or None. A row of sign 0 does not change."""
    row_indices = np.flatnonzero(np.diff(A.indptr))
    A = A[row_indices]
    fixed_mask = signs[row_indices] == 0
    A.data *= np.repeat(signs[row_indices] + fixed_mask, np.diff(A.indptr))
    slacks = (signs * rows)[row_indices]
    min_multipliers = np.where(fixed_mask, -np.inf, 0.0)
    transposed = A.T.tocsr()
    z = np.zeros(A.shape[1])
    multipliers = np.zeros(len(slacks))
    factorized_mask = None
    for _ in range(MAX_STEPS):
        updated = np.maximum(multipliers - PENALTY * slacks, min_multipliers)
        active_mask = updated > min_multipliers
        if factorized_mask is None or (active_mask != factorized_mask).any():
            scaled = transposed.copy()
            scaled.data *= (1 + PENALTY * active_mask)[scaled.indices]
            factorization = factorize_square_sparse(scaled @ A)
            factorized_mask = active_mask
        step = factorization.solve(transposed @ (updated - slacks))
        row_steps = A @ step
        z += step
        slacks += row_steps
        # A row that leaves the active set has kept the step short.
        has_released_row = (multipliers - PENALTY * slacks)[active_mask & ~fixed_mask].min(
            initial=0
        ) < -tolerance
        if np.abs(row_steps).max() <= tolerance and not has_released_row:
            if np.abs(updated - multipliers).max() <= PENALTY * tolerance:
                return z
            multipliers = updated
    return None
