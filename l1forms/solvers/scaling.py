"""Equilibration of a problem for a general-purpose solver, and its inverse.

The columns of X are centered and scaled to unit norm, and a tall dense X is compressed to its triangular QR
factor. Each term is scaled to rows of about unit norm. A radius on a squared norm becomes a radius on the
norm.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.utils.typing import Array, Matrix

MIN_RADIUS_SCALE = 1e-4  # a small radius is scaled up to 1, by at most the reciprocal of this
MIN_RESPONSE_SCALE = 1e-100  # a smaller response counts as zero, and is not scaled
QR_BLOCK_SIZE = 32


@dataclass(frozen=True)
class ScaledProblem:
    """The equilibrated problem, with the factors that convert its solution to the original units."""

    problem: Problem
    hyperparameters: Hyperparameters
    coef_offset: float
    coef_scales: Array  # b = coef_offset + coef_scales * (scaled b)
    lam_scales: list[float]  # lam = lam_scale * (scaled lam), for each term
    dual_scales: list[Array | float]  # likewise for the row duals of each block
    row_norms: list[Array]  # of the scaled rows of each block

    def invert(self, candidate: Candidate) -> Candidate:
        """Convert a candidate for the scaled problem to the original problem."""
        lam = [value * scale if value else 0.0 for value, scale in zip(candidate.lam, self.lam_scales)]
        coef = self.coef_offset + self.coef_scales * candidate.coef
        duals = candidate.duals and [u * scale for u, scale in zip(candidate.duals, self.dual_scales)]
        radii = self.hyperparameters.radius
        dual_values = [None if radius is None else value for radius, value in zip(radii, lam)]
        return Candidate(coef, lam, candidate.active_masks, duals, dual_values, unrefined_coef=coef)


class _ScaledLoss(NamedTuple):
    quadratic: QuadraticModel
    coef_offset: float
    coef_scales: Array
    loss_scale: float


def scale_problem(problem: Problem, hyperparameters: Hyperparameters) -> ScaledProblem:
    is_signal = isinstance(problem.quadratic, SignalModel)
    scale_loss = _scale_signal if is_signal else _scale_regression
    quadratic, coef_offset, coef_scales, loss_scale = scale_loss(problem)
    penalties: list[StructuredPenalty] = []
    dual_scales: list[Array | float] = []
    lam_scales = []
    row_norms = []
    for k, penalty in enumerate(problem.penalties):
        lam = hyperparameters.lam[k]
        radius = hyperparameters.radius[k]
        D, norms = _scale_columns(penalty.operator, coef_scales)
        row_count = len(norms)
        row_scale = float(np.sort(norms)[row_count // 2]) if row_count else 1.0
        square_derivative = 1.0  # d(t²)/dt, if the radius t² becomes the radius t
        if radius is not None:
            if penalty.is_quadratic:
                radius = radius**0.5
                square_derivative = 2 * radius
                group_sizes = np.array([row_count] if row_count else [], int)
                penalty = GroupPenalty(penalty.operator, group_sizes=group_sizes)
            if radius:
                row_scale *= min(max(radius / row_scale, MIN_RADIUS_SCALE), 1.0)
            hyperparameters = hyperparameters.replace_term(k, radius=radius / row_scale)
        lam_scale = np.inf
        if square_derivative:
            lam_scale = loss_scale / row_scale**penalty.degree / square_derivative
        if lam is not None:
            hyperparameters = hyperparameters.replace_term(k, lam=lam / lam_scale)
        D.data /= row_scale
        penalties.append(penalty.with_operator(_wrap_matrix(D)))
        lam_scales.append(lam_scale)
        dual_scales.append(loss_scale / row_scale)
        row_norms.append(norms / row_scale)

    constraints = problem.constraints
    if constraints is not None:
        A, norms = _scale_columns(constraints.operator, coef_scales)
        A.data /= np.repeat(norms, np.diff(A.indptr))
        constraints = Constraints(SparseOperator(A), constraints.lower / norms, constraints.upper / norms)
        dual_scales.append(loss_scale / norms)
        row_norms.append(np.ones(len(norms)))
    scaled = Problem(quadratic, tuple(penalties), constraints)
    return ScaledProblem(
        scaled, hyperparameters, coef_offset, coef_scales, lam_scales, dual_scales, row_norms
    )


def _scale_columns(operator: Operator, scales: Array) -> tuple[Matrix, Array]:
    """Return D diag(scales) and the norms of its rows."""
    D = operator.matrix.copy()
    D.data *= scales[D.indices]
    return D, np.sqrt(np.add.reduceat(D.data**2, D.indptr[:-1]))


def _wrap_matrix(D: Matrix) -> Operator:
    """Return the operator of `D`, which has no zero row. CVXPY compiles a selection faster than a matrix."""
    return SelectionOperator(D.shape[1], D.indices, D.data) if D.nnz == D.shape[0] else SparseOperator(D)


def _scale_signal(problem: Problem) -> _ScaledLoss:
    """Scale y to unit mean square and the weights to unit mean. Center y if no term depends on its mean."""
    design = problem.design
    ones = np.ones(design.p)
    mean_weight = design.weight_sum / design.n
    is_shift_invariant = problem.constraints is None and not any(
        block.operator.matvec(ones).any() for block in problem.row_blocks
    )
    offset = float(design.compute_mean(problem.quadratic.y)) if is_shift_invariant else 0.0
    y = (problem.quadratic.y - offset) * (design.apply_weights(ones) > 0)
    y_scale = _choose_response_scale(float(design.compute_mean(y * y)) ** 0.5, problem, ones)
    weights = None if design.weights is None else design.weights / mean_weight
    return _ScaledLoss(SignalModel(y / y_scale, weights), offset, y_scale * ones, mean_weight * y_scale**2)


def _scale_regression(problem: Problem) -> _ScaledLoss:
    design = problem.design
    y = problem.quadratic.y
    column_norms = replace_zeros(design.column_norms)
    y_scale = _choose_response_scale(problem.quadratic.y_norm, problem, 1 / column_norms)
    if sp.issparse(design.matrix):
        X = design.matrix @ sp.diags_array(1 / column_norms)
        quadratic = QuadraticModel(X, y / y_scale, design.weights, design.has_intercept)
    else:
        augmented = np.empty((design.n, design.p + 1), order="F")  # [X, y]
        augmented[:, :-1] = design.whiten_columns(design.matrix)
        augmented[:, -1] = design.whiten_columns(y[:, None])[:, 0]
        augmented /= np.append(column_norms, y_scale)
        if design.n > design.p:
            factored = lapack.dgeqrt(min(QR_BLOCK_SIZE, design.p), augmented, overwrite_a=True)[0]
            augmented = np.triu(factored[: design.p])
        quadratic = QuadraticModel(augmented[:, :-1], augmented[:, -1])
    return _ScaledLoss(quadratic, 0.0, y_scale / column_norms, y_scale**2)


def _choose_response_scale(y_scale: float, problem: Problem, column_scales: Array) -> float:
    """Return `y_scale`, or the largest scaled distance from b = 0 to a constraint if that is greater."""
    constraints = problem.constraints
    if constraints is not None:
        violations = np.abs(np.clip(0.0, constraints.lower, constraints.upper))
        row_norms = _scale_columns(constraints.operator, column_scales)[1]
        y_scale = max(y_scale, float((violations / row_norms).max()))
    return y_scale if y_scale > MIN_RESPONSE_SCALE else 1.0
