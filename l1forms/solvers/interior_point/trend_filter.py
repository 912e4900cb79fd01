"""Trend filtering with a working set of knots.

Far from a knot, high-order differences are too ill-conditioned for any factorization of D'D. Each round
therefore restricts b = B a to the discrete splines whose knots are in the working set, and solves

    minimize over a  Q(B a) + lam ||J a||_1

by the interior-point method, where J a is the vector of jumps at the knots. Cumulative sums of the gradient
give the duals u of all other rows, and the local maxima of |u| above lam are added to the working set.

References: Kim, Koh, Boyd and Gorinevsky (2009), "l1 trend filtering", SIAM Review 51(2); Tibshirani (2022),
"Divided differences, falling factorials, and discrete splines", Foundations and Trends in Machine Learning
15(6).
"""

import numpy as np

from l1forms.linalg.operator import scatter_values
from l1forms.linalg.spline_face import SplineFace, SplineOperator
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.interior_point import mehrotra, solver
from l1forms.solvers.interior_point.kkt import Hessian, build_augmented_solver
from l1forms.utils.typing import Array

INITIAL_KNOT_COUNT = 200  # evenly spaced, for a short signal; a regression starts with a quarter as many
MAX_ROUNDS = 60
MAX_STALLED_ROUNDS = 6
PERMANENT_ENTRY_COUNT = 2  # a knot that has entered this often stays in the working set, to prevent cycling
DUAL_TOLERANCE = 1e-13  # relative to lam
GAP_TOLERANCE = 1e-15  # adjacent rows have nearly equal duals, so only a small gap identifies the knots
MIN_WARM_START_ERROR = 1e-7
NEIGHBOR_FRACTIONS = (0.0, 0.25, 0.6)  # of the distance from a violated row to the adjacent knots
MAX_LOCAL_VIOLATION = 0.005  # relative to lam; below it, the knots move by only a few rows
VIOLATED_ROW_OFFSETS = (-2, -1, 1, 2)  # of the rows that are then added too
KNOT_OFFSETS = (-1, 1)

# The interior-point method fails on an ill-conditioned J. For m even knots its condition number is about
# m^order, and a cluster of adjacent knots raises it to about (row count)^(order - 1).
MAX_INITIAL_CONDITION = 1e9
MAX_CLUSTER_CONDITION = 2e10  # above it, only the violated rows are added, and not their neighbors


def solve(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None = None
) -> Candidate:
    D = problem.penalties[0].operator
    assert isinstance(D, SplineOperator)
    adds_neighbors = float(D.shape[0]) ** (D.order - 1) <= MAX_CLUSTER_CONDITION
    return _run_rounds(D, problem, hyperparameters, warm_start, adds_neighbors)


def _run_rounds(
    D: SplineOperator,
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: Candidate | None,
    adds_neighbors: bool,
) -> Candidate:
    """With `adds_neighbors` fewer rounds are needed. If a round then fails, restart without them."""
    row_count = D.shape[0]
    knot_count = INITIAL_KNOT_COUNT // 4
    if isinstance(problem.quadratic, SignalModel):  # a round costs more on a long signal, so start nearer
        knot_count = int(np.clip(row_count // 100, INITIAL_KNOT_COUNT, 2 * INITIAL_KNOT_COUNT))
    knot_count = min(knot_count, int(MAX_INITIAL_CONDITION ** (1 / D.order)))
    knots = np.unique(np.linspace(0, row_count - 1, knot_count).astype(int))
    if warm_start is not None and warm_start.active_masks is not None:
        knots = np.union1d(knots, np.flatnonzero(~warm_start.active_masks[0]))
    entry_counts = np.zeros(row_count, np.int8)
    entry_counts[[0, -1]] = PERMANENT_ENTRY_COUNT
    candidate = warm_start
    warm_start_error = solver.DEFAULT_WARM_START_ERROR
    jumps = None  # D b of the latest round
    best_candidate = None
    min_violation = np.inf
    stalled_rounds = 0
    for _ in range(MAX_ROUNDS):
        if len(knots) > max(row_count / 6, 4 * INITIAL_KNOT_COUNT):  # add every row that involves any data
            observed_mask = D.abs_matvec(problem.design.column_norms) > 0
            if observed_mask.all():
                return solver.solve(problem, hyperparameters, candidate, warm_start_error)
            entry_counts[observed_mask] = PERMANENT_ENTRY_COUNT
            knots = np.union1d(knots, np.flatnonzero(observed_mask))

        face = D.get_face(scatter_values(np.ones(len(knots), bool), knots, row_count) == 0)
        start = None
        if candidate is not None and candidate.duals is not None:
            rows = (face.matvec(candidate.coef) if jumps is None else jumps)[knots]
            start = mehrotra.WarmStart(rows, candidate.duals[0][knots], candidate.lam, warm_start_error)
        solution = _solve_on_splines(face, problem, hyperparameters, start)
        if adds_neighbors and best_candidate is not None and not solution.is_accurate:
            return _run_rounds(D, problem, hyperparameters, warm_start, adds_neighbors=False)
        coef = face.basis.matvec(solution.coef)
        assert face.jumps is not None
        jumps = scatter_values(face.jumps.matvec(solution.coef), knots, row_count)
        lam = solution.lam[0]
        duals = face.solve_duals(-problem.quadratic.compute_gradient(coef), solution.duals)
        active_mask = ~scatter_values(~solution.active_mask, knots, row_count)
        candidate = Candidate(coef, [lam], [active_mask], [duals])

        dual_limit = lam * (1 + DUAL_TOLERANCE)
        violations = duals - duals.clip(-dual_limit, dual_limit)
        violations[knots] = 0.0
        violated_rows = np.flatnonzero(D.select_violated_rows(violations, active_mask))
        if not len(violated_rows):
            return candidate
        relative_violation = np.abs(violations[violated_rows]).max() / lam if lam else np.inf
        if relative_violation < min_violation:
            best_candidate = candidate
            min_violation = relative_violation
            stalled_rounds = 0
        elif best_candidate is not None:
            stalled_rounds += 1
            if stalled_rounds == MAX_STALLED_ROUNDS:
                break  # clustered knots are too ill-conditioned, so the refinement continues from here

        warm_start_error = float(np.clip(0.3 * relative_violation, MIN_WARM_START_ERROR, 1.0))
        entry_counts[violated_rows] += 1
        kept_mask = ~solution.active_mask | (entry_counts[knots] >= PERMANENT_ENTRY_COUNT)
        added_rows = [violated_rows]
        if len(violated_rows) < INITIAL_KNOT_COUNT and adds_neighbors:
            added_rows = [_add_neighbors(violated_rows, knots)]
            if relative_violation < MAX_LOCAL_VIOLATION:
                added_rows.append(np.add.outer(violated_rows, VIOLATED_ROW_OFFSETS))
                added_rows.append(np.add.outer(knots[~solution.active_mask], KNOT_OFFSETS))
        knots = np.union1d(knots[kept_mask], np.concatenate(added_rows, axis=None).clip(0, row_count - 1))
    assert candidate is not None
    return best_candidate or candidate


def _add_neighbors(rows: Array, knots: Array) -> Array:
    """Return `rows` and rows between them and the adjacent knots. Alone, a row only bisects that interval."""
    next_indices = knots.searchsorted(rows)
    distances = knots.take([next_indices - 1, next_indices], mode="clip") - rows
    return rows + np.multiply.outer(NEIGHBOR_FRACTIONS, distances).astype(int)


def _solve_on_splines(
    face: SplineFace,
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: mehrotra.WarmStart | None,
) -> mehrotra.L1Solution:
    """Return the minimizer over the splines of `face`, in B-spline coordinates."""
    assert face.jumps is not None
    quadratic = problem.quadratic
    design = problem.design
    jumps = face.jumps.matrix
    if isinstance(quadratic, SignalModel):
        H = Hessian(face.basis.compute_gram(design.weights))
    else:
        A = design.whiten_columns(face.basis.restrict_columns(design.matrix))
        H = Hessian(A.T @ A)
    c = face.basis.rmatvec(design.rmatvec(quadratic.y))
    program = mehrotra.L1Program(
        H, c, quadratic.y_norm**2, jumps, [jumps.shape[0]], hyperparameters, gap_tolerance=GAP_TOLERANCE
    )
    return mehrotra.solve_program(program, build_augmented_solver(H, jumps), warm_start)
