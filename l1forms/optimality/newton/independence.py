"""A quick test that many sparse columns are independent, which makes a minimizer on them unique.

Positive row weights do not change the rank, so the test uses those that equilibrate the rows, and not the
curvatures. For the weighted, centered and normalized columns B, an iteration on B'B x = 0 leaves the null
vector in its random start unchanged, so it reaches x = 0 only if there is no null space. Successive
over-relaxation runs while it contracts quickly, because an epoch reads B once. Conjugate gradients follow.
"""

from collections.abc import Callable

import numpy as np

from l1forms.linalg.conjugate_gradients import MAX_CG_RECOVERY_ERROR, TRIAL_CG_ITERATIONS
from l1forms.optimality.newton.column_subset import ColumnSubset
from l1forms.solvers.working_set.kernels import compute_correlations, run_unpenalized_epoch, update_state
from l1forms.utils.typing import Array

MIN_ROW_SQUARES = 1e-2  # added to each row's sum of squares, so that an empty row gets a finite weight
MIN_CURVATURE = 1e-6  # of a search direction; a flatter one may be the rounding error of a null vector
RELAXATION = 1.25
MAX_CONTRACTION = 0.75  # of ||x|| in an epoch
MAX_ITERATIONS = 2 * TRIAL_CG_ITERATIONS


def verify_independence(design: ColumnSubset, column_mask: Array) -> bool:
    """Return True if the columns `column_mask` of a sparse Xc are independent. False means unknown."""
    if not design.column_norms[column_mask].all():
        return False
    weights = _compute_row_weights(design, column_mask)
    columns, (sums, sums_of_squares) = design.scale_rows(np.sqrt(weights))
    columns = columns._replace(means=sums * (design.has_intercept / np.sqrt(weights.sum())))
    norms = np.sqrt(sums_of_squares)
    scales = np.divide(1, norms, out=np.zeros(design.p), where=column_mask)

    def compute_state(coef: Array) -> Array:
        state = np.zeros(design.n + 1)
        update_state(columns, state, coef)
        return state

    def multiply_gram(v: Array) -> Array:
        product = np.empty(design.p)
        compute_correlations(columns, compute_state(-scales * v), product)
        return scales * product

    x = np.random.default_rng(0).standard_normal(design.p) * column_mask
    coef = scales * x
    state = compute_state(coef)
    step_sizes = RELAXATION * scales**2
    previous_norm = np.inf
    while (norm := np.linalg.norm(x)) < MAX_CONTRACTION * previous_norm:
        previous_norm = norm
        run_unpenalized_epoch(columns, state, coef, step_sizes)
        x = norms * coef
        if np.abs(x).max() <= MAX_CG_RECOVERY_ERROR:
            return True
    return _verify_convergence(multiply_gram, x)


def _compute_row_weights(design: ColumnSubset, column_mask: Array) -> Array:
    """Return the weights that give each row of the normalized columns `column_mask` about the norm 1."""
    inverse_squares = np.divide(1, design.column_norms**2, out=np.zeros(design.p), where=column_mask)
    row_squares = np.zeros(design.n)
    update_state(design.columns._replace(data=design.columns.data**2), row_squares, -inverse_squares)
    return design.explicit_weights / (design.explicit_weights * row_squares + MIN_ROW_SQUARES)


def _verify_convergence(multiply_gram: Callable[[Array], Array], x: Array) -> bool:
    """Return whether conjugate gradients on B'B x = 0 take `x` to 0."""
    residual = multiply_gram(x)
    direction = residual.copy()
    squared_norm = residual @ residual
    for _ in range(MAX_ITERATIONS):
        product = multiply_gram(direction)
        curvature = direction @ product
        if not curvature > MIN_CURVATURE * (direction @ direction):
            return False
        x -= squared_norm / curvature * direction
        if np.abs(x).max() <= MAX_CG_RECOVERY_ERROR:
            return True
        residual -= squared_norm / curvature * product
        previous_norm, squared_norm = squared_norm, residual @ residual
        direction = residual + squared_norm / previous_norm * direction
    return False
