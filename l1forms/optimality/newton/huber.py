"""The minimizers of Huber's loss, which is not strictly convex.

Near a minimizer the loss is least squares on the inliers, the rows with |r| < delta, plus a linear function
of the outliers. The minimizers are those of this model at which each outlier keeps sign(r) r >= delta. With
these inequalities as constraints, the tie-breaking rule of least squares selects one of them.

With an intercept and no inliers, nothing ties the intercept to the coefficients. It is then eliminated from
the inequalities by adding each one of a positive residual to each one of a negative residual
(Fourier-Motzkin elimination), and is the midpoint of its interval at the selected coefficients.
"""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import replace_zeros
from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import LocalModel
from l1forms.optimality.pipeline import Solution, refine_and_certify
from l1forms.optimality.solution_set import ConstraintBlock, find_strongly_active_rows
from l1forms.problem.constraints import stack_constraints
from l1forms.problem.smooth_losses import Huber
from l1forms.utils.arrays import to_dense
from l1forms.utils.typing import Array, Matrix

# Relative to delta; a row this close to it can move outwards at no cost. The second is used if the first
# gives no certificate, because a row between the two is then an inlier.
BOUNDARY_TOLERANCES = (1e-9, 1e-13)
CANCELLATION_TOLERANCE = 1e-12  # of an entry of X minus the inliers' mean, relative to that mean
MAX_HULL_DIMENSION = 4  # of the directions; a convex hull in more costs more than it saves
MIN_HULL_POINTS = 20


def exclude_boundary(objective: SmoothObjective, tolerance: float) -> SmoothObjective:
    """Return an objective whose curvature is 0 on the outliers and on the rows with |r| = delta."""
    assert isinstance(objective.loss, Huber)
    return replace(objective, loss=Huber(objective.loss.delta * (1 - tolerance)))


def find_outliers(objective: SmoothObjective, point: Point) -> Array:
    """Return the indices of the rows of positive weight that have no curvature."""
    _, curvatures = objective.get_derivatives(point)
    return np.flatnonzero((curvatures == 0) & (objective.design.explicit_weights > 0))


def compute_outlier_term_sums(objective: SmoothObjective, outlier_rows: Array) -> Array:
    """Return a bound on sum w |x| delta over the outliers, for each column x."""
    assert isinstance(objective.loss, Huber)
    design = objective.design
    return objective.loss.delta * np.sqrt(design.explicit_weights[outlier_rows].sum()) * design.column_norms


def has_free_intercept(objective: SmoothObjective, outlier_rows: Array) -> bool:
    """Return whether there is an intercept and no inlier, so that the loss has no curvature in it."""
    design = objective.design
    return design.has_intercept and len(outlier_rows) == np.count_nonzero(design.explicit_weights)


def drop_intercept(objective: SmoothObjective) -> SmoothObjective:
    """Return the objective without an intercept, for a model whose weights are all 0 and have no mean."""
    design = objective.design
    return replace(objective, design=replace(design, has_intercept=False, column_means=np.zeros(design.p)))


def compute_center_range(objective: SmoothObjective, point: Point, coef: Array) -> tuple[float, float]:
    """Return the interval of the centers at which, with `coef`, each outlier of `point` keeps its side."""
    assert isinstance(objective.loss, Huber)
    sides = np.sign(objective.y - point.eta) * (objective.design.explicit_weights > 0)
    residuals = objective.y - objective.compute_predictor(coef, 0.0)
    delta = objective.loss.delta
    return float(residuals[sides < 0].max() + delta), float(residuals[sides > 0].min() - delta)


def solve_with_outlier_constraints(
    objective: SmoothObjective, point: Point, rows: Array, model: LocalModel, solution: Solution
) -> Solution:
    """Return the selected minimizer of `model`, of which `solution` is one, for the outliers `rows`."""
    assert isinstance(objective.loss, Huber)
    problem = solution.problem
    residuals = objective.y[rows] - point.eta[rows]
    slacks = np.maximum(np.abs(residuals) - objective.loss.delta, 0.0)
    basis = problem.stack_active_rows(find_strongly_active_rows(solution.build_face())).basis
    columns = np.flatnonzero(np.diff(sp.csr_array(basis.matrix).indptr))  # these differ among minimizers
    A = sp.diags_array(np.sign(residuals)) @ _build_predictor_rows(objective, model, rows, columns)
    if has_free_intercept(objective, rows):
        A, slacks = _eliminate_intercept(A, slacks, residuals > 0, basis)
    blocks: list[ConstraintBlock] = [(A, -np.inf, A @ point.coef + slacks)]
    bounded_mask = np.zeros(0, bool)  # stacking drops the other rows, which a refit has
    if (previous := problem.constraints) is not None:
        blocks.insert(0, (previous.operator.matrix, previous.lower, previous.upper))
        bounded_mask = np.isfinite(previous.lower) | np.isfinite(previous.upper)
    constraints = stack_constraints(blocks)
    candidate = solution.iterate.to_candidate()._replace(is_converged=True)
    if constraints is not None:
        term_count = len(problem.penalties)

        def extend_rows(values: list[Array], dtype: type) -> list[Array]:
            known = np.concatenate([np.zeros(0, dtype), *values[term_count:]])[bounded_mask]
            return [*values[:term_count], np.pad(known, (0, len(constraints.lower) - len(known)))]

        candidate = candidate._replace(
            active_masks=extend_rows(solution.iterate.active_masks, bool),
            duals=extend_rows(list(candidate.duals or ()), float),
        )
    constrained = replace(problem, constraints=constraints)
    return refine_and_certify(constrained, solution.hyperparameters, candidate, solution.solver)


def _build_predictor_rows(
    objective: SmoothObjective, model: LocalModel, rows: Array, columns: Array
) -> Matrix:
    """Return the change of eta on `rows` as a function of the coefficients, of which `columns` can change."""
    design = objective.design
    A = design.matrix[:, columns][rows]
    if model.quadratic.design.has_intercept:  # the intercept keeps the inliers' mean of eta
        means = (design.column_means + model.mean_changes)[columns]
        A = A - means
        A[np.abs(A) <= CANCELLATION_TOLERANCE * np.abs(means)] = 0.0
    return sp.csr_array(A) @ sp.eye_array(design.p, format="csr")[columns]


def _eliminate_intercept(A: Matrix, slacks: Array, is_positive: Array, basis: Basis) -> tuple[Matrix, Array]:
    """Return the conditions on d in `basis` under which some c satisfies A d ± c <= `slacks`."""
    coordinates = to_dense(basis.restrict_columns(A))
    positive, negative = (
        rows[_find_envelope_rows(coordinates[rows], slacks[rows])]
        for rows in (np.flatnonzero(is_positive), np.flatnonzero(~is_positive))
    )
    first = positive.repeat(len(negative))
    second = np.tile(negative, len(positive))
    return A[first] + A[second], slacks[first] + slacks[second]


def _find_envelope_rows(coordinates: Array, slacks: Array) -> Array:
    """Return rows that include each one at which `slacks` - `coordinates` z is least for some z."""
    order = slacks.argsort()
    rows = order[np.unique(coordinates[order], axis=0, return_index=True)[1]]
    if len(rows) < MIN_HULL_POINTS or coordinates.shape[1] > MAX_HULL_DIMENSION:
        return rows
    from scipy.spatial import ConvexHull  # slow to import

    points = np.column_stack([coordinates[rows], slacks[rows]])
    points = (points - points.min(axis=0)) / replace_zeros(np.ptp(points, axis=0))
    return rows[ConvexHull(points, qhull_options="QJ").vertices]  # QJ accepts coplanar points
