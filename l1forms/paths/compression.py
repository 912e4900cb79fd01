"""Reduction of a tall least-squares problem to one with at most p rows and the same minimizers."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from l1forms.linalg.operator import scatter_values
from l1forms.paths.base import compute_loss
from l1forms.problem.column_reduction import MIN_GRAM_RCOND, ColumnReduction
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.problem import Problem

MAX_COMPRESSED_COLUMNS = 3000


def find_reduction(problem: Problem) -> ColumnReduction | None:
    """Return the `ColumnReduction` of X, or None if X is wide, too large or ill conditioned."""
    design = problem.design
    if isinstance(problem.quadratic, SignalModel) or design.p > min(design.n, MAX_COMPRESSED_COLUMNS):
        return None
    return problem.quadratic.column_reduction


def compress_problem(problem: Problem, min_rcond: float = MIN_GRAM_RCOND) -> Problem | None:
    """Return `problem` with X replaced by the R of its `ColumnReduction`, or None if it has none.

    The loss of the result differs from the original by a constant.
    """
    quadratic = problem.quadratic
    design = quadratic.design
    reduction = find_reduction(problem)
    if reduction is None or reduction.rcond < min_rcond:
        return None
    rows = np.asfortranarray(reduction.build_rows())
    row_count = len(rows)
    compressed_design = DesignMatrix(
        n=row_count,
        p=design.p,
        stored_matrix=rows,
        is_sparse=False,
        weights=None,
        weight_sum=float(row_count),
        has_intercept=False,
        shift=np.zeros(design.p),
        column_means=np.zeros(design.p),
        column_norms=design.column_norms,
        has_full_column_rank=row_count == design.p,
        factor_columns=design.factor_columns,
    )
    correlations = -quadratic.compute_gradient(np.zeros(design.p))
    compressed = QuadraticModel.from_design(compressed_design, reduction.solve_transposed(correlations))
    compressed.share_statistics(quadratic)
    return replace(problem, quadratic=compressed)


def compute_omitted_loss(problem: Problem, compressed: Problem) -> float:
    """Return the loss of `problem` minus that of `compressed`, which is the least-squares minimum."""
    reduction = compressed.quadratic.column_reduction
    assert reduction is not None
    kept_coef = lapack.dtrtrs(reduction.factor, compressed.quadratic.y)[0]
    return compute_loss(
        problem.quadratic, scatter_values(kept_coef, reduction.kept_indices, problem.design.p)
    )
