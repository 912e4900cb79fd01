"""The grid points at which the KKT conditions, tested to rounding error, do not determine the predictions.

An error e in the gradient changes the fitted values by up to e / s, where s is the smallest singular value of
X on the face. The grid methods read the Gram matrix, so e is at least eps sum_j ||x_j|| |b_j|, and a warm
start may already be within e of the conditions. A norm prevents a face with a small s, unless its lam is
negligible or its null space contains the nearly dependent direction. The coefficients then cancel in X b.
"""

from collections.abc import Sequence

import numpy as np

from l1forms.paths.compression import find_reduction
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Hyperparameters, Problem
from l1forms.utils.typing import Array

MAX_CANCELLATION = 300  # sum_j ||x_j|| |b_j| over ||y||; the relative error is about eps times its square
MIN_RELATIVE_PENALTY = 1e-8  # lam times the absolute sum of column j of D, over ||x_j|| ||y||


def find_sensitive_points(problem: Problem, grid: Sequence[Hyperparameters], coefs: Array) -> list[int]:
    """Return the indices of the points to solve from the rows of X. `coefs` has a row for each point."""
    quadratic = problem.quadratic
    design = problem.design
    is_linear = problem.constraints is None and all(penalty.is_quadratic for penalty in problem.penalties)
    if isinstance(quadratic, SignalModel) or is_linear:
        return []
    if quadratic.independent_columns is not None and len(quadratic.independent_columns) == design.p:
        return []
    is_sensitive = np.abs(coefs) @ design.column_norms > MAX_CANCELLATION * quadratic.y_norm
    for index, penalty in enumerate(problem.penalties):
        if penalty.has_kink and grid[0].lam[index] is not None:
            column_sums = penalty.operator.abs_rmatvec(np.ones(penalty.operator.shape[0]))
            scale = (design.column_norms / np.where(column_sums > 0, column_sums, np.inf)).max()
            lams = np.array([point.lam[index] for point in grid])
            is_sensitive |= lams < MIN_RELATIVE_PENALTY * scale * quadratic.y_norm
    if not is_sensitive.any():
        return []
    reduction = find_reduction(problem)
    if reduction is not None and (len(reduction.kept_indices) == design.p or not problem.breaks_ties):
        return []
    return np.flatnonzero(is_sensitive).tolist()
