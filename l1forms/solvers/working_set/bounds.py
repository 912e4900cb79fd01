"""Linear constraints whose rows each select one coefficient, as bounds lower <= b <= upper."""

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.problem.constraints import Constraints
from l1forms.problem.problem import Problem
from l1forms.utils.typing import Array


def _compute_row_bounds(constraints: Constraints) -> tuple[Array, Array, Array]:
    """Return each row's column, and its lower and upper bound on that coefficient."""
    A = constraints.operator
    assert isinstance(A, SelectionOperator)
    first = constraints.lower / A.weights
    second = constraints.upper / A.weights
    return A.columns, np.minimum(first, second), np.maximum(first, second)


def build_bounds(constraints: Constraints) -> Array:
    """Return the lower and upper bounds as two rows. Raise SolveError if they cross."""
    columns, row_lower, row_upper = _compute_row_bounds(constraints)
    lower, upper = bounds = np.repeat([[-np.inf], [np.inf]], constraints.operator.shape[1], axis=1)
    np.maximum.at(lower, columns, row_lower)
    np.minimum.at(upper, columns, row_upper)
    if (lower > upper).any():
        raise SolveError(
            f"The lower bound of coefficient {np.argmax(lower > upper)} exceeds its upper bound."
        )
    return bounds + 0.0


def find_sign_bounds(constraints: Constraints) -> Array | None:
    """Return the masks of the lower and the upper bounds of 0, or None if there is another constraint."""
    if not isinstance(constraints.operator, SelectionOperator):
        return None
    limits = np.append(constraints.lower, constraints.upper)
    return None if limits[np.isfinite(limits)].any() else build_bounds(constraints) == 0


def find_active_rows(problem: Problem, coef: Array) -> list[Array]:
    """Return the active rows of each block. A b need not equal a bound exactly where b does."""
    assert problem.constraints is not None
    columns, row_lower, row_upper = _compute_row_bounds(problem.constraints)
    masks = [
        penalty.find_zero_groups(penalty.operator.matvec(coef)) & penalty.has_kink
        for penalty in problem.penalties
    ]
    return [*masks, (coef[columns] <= row_lower) | (coef[columns] >= row_upper)]


def project_correlations(correlations: Array, bounds: Array | None) -> Array:
    """Return X'r, with 0 where `bounds` prevent a zero coefficient from moving in that direction."""
    if bounds is None:
        return correlations
    lower, upper = bounds
    return correlations * np.where(correlations > 0, upper > 0, lower < 0)
