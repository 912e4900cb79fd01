"""The choice among several minimizers, by a rule that does not depend on the solver.

1. If every lam is 0, minimize the sum of the norms.
2. Minimize the sum of ||D b||² over the terms with lam > 0, or over all the terms if there is none.
3. Minimize ||b||.

Each step is an auxiliary problem over the minimizers of the previous step.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.optimality.active_set import build_unrefined_face, refine_candidate
from l1forms.optimality.auxiliary import solve_auxiliary_problem
from l1forms.optimality.face import Face
from l1forms.optimality.multipliers import select_min_multipliers
from l1forms.optimality.solution_set import (
    find_strongly_active_rows,
    is_provably_unique,
    restrict_to_minimizers,
)
from l1forms.optimality.tiers import ZERO_ROW_TOLERANCE, minimize_in_tiers, minimize_rows
from l1forms.problem.constraints import Constraints, stack_constraints
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.penalties import GroupPenalty, L1Penalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.row_gram import is_wide_ridge, solve_min_norm
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, compute_error_ratio
from l1forms.solvers.registry import is_small, iter_candidates, make_zero_candidate
from l1forms.solvers.weight_capping import MAX_WEIGHT_RATIO
from l1forms.utils.typing import Array, Matrix

LAST_SEGMENT_FRACTIONS = (
    1e-6,
    1e-7,
    1e-9,
)  # of a term's reference lam, tried in search of the path's last segment
WARM_START_FRACTION = 1e-4  # of the reference lam, at which a solve has nearly the support of the path's end
LAM_DESCENT_FACTOR = 1e-2
MAX_LAM_INCREASES = 4
LAM_INCREASE_FACTOR = 4.0
MAX_LAST_SEGMENT_ROUNDS = 20
MAX_SIGN_REPAIRS = 4
MAX_MULTIPLIER_UPDATES = 12
FITTED_TOLERANCE = 1e-14  # relative to ||y||, of the change in the fitted values at the path's end
NORM_TOLERANCE = 1e-13  # relative, between the norms of two minimizers
MAX_NEGLIGIBLE_LAM = 1e5  # in allowances, of a term's gradient whose duals can show false ties
MAX_UNRESOLVED_GRADIENT = 1.0  # in allowances, of a squared row that iterative refinement may miss
MAX_SHRINKAGE = 1e3  # of the coefficients; beyond it the first minimizer's rounding errors remain
GAP_ELIMINATION_PASSES = 3
MAX_COLD_START_COLUMNS = 100
MIN_NULL_SPACE_EXCESS = (
    100  # of the null space's dimension over the row space's, for projecting on the latter
)


def select_minimizer(face: Face) -> Face:
    """Return the optimal face of the minimizer that the rule selects."""
    problem = face.problem
    iterate = face.iterate
    if _has_negligible_rows(face, MAX_NEGLIGIBLE_LAM):
        return move_to_minimizer(face, _minimize_weighted_norm(face))
    if _has_negligible_lam(face) and (last_segment := _solve_on_last_segment(face)):
        return last_segment
    coef = _interpolate_gaps(face)
    if coef is not None:
        return move_to_minimizer(face, coef)
    selected = face
    term_indices = [index for index in range(len(problem.penalties)) if iterate.lam[index] > 0]
    if not term_indices:
        term_indices = list(range(len(problem.penalties)))
        # Step 2 covers squared terms alone, and norms that are already 0.
        has_kink = any(penalty.has_kink for penalty in problem.penalties)
        if has_kink and any(iterate.compute_norm(problem, index) for index in term_indices):
            for fraction in LAST_SEGMENT_FRACTIONS:
                if path_end := _find_path_end(face, fraction):
                    return path_end
            if path_end := _find_curved_path_end(face):
                return path_end
            selected = minimize_norms(face, term_indices)
    operators = [problem.penalties[index].operator for index in term_indices]
    return move_to_minimizer(face, _minimize_squares(selected, operators, may_be_unique=selected is not face))


def _minimize_squares(face: Face, operators: Sequence[Operator], may_be_unique: bool) -> Array:
    """Return the minimizer of the face's problem that steps 2 and 3 of the rule select."""
    if may_be_unique and is_provably_unique(face):
        return face.iterate.coef
    if any(D.shape[0] and not isinstance(D, IdentityOperator) for D in operators):
        D = sp.vstack([D.matrix for D in operators], "csr")
        if any(D.shape[0] and D.weight_ratio > MAX_WEIGHT_RATIO for D in operators):
            face = minimize_in_tiers(face, D, is_squared=True)
        else:
            restricted = restrict_to_minimizers(face, face.problem.quadratic)
            face = minimize_rows(*restricted, D, face.iterate.coef, is_squared=True)
        if is_provably_unique(face):
            return face.iterate.coef
    return _minimize_coefficient_norm(face)


def has_unresolved_curvature(face: Face) -> bool:
    """Return whether a squared term makes the minimizer unique through rows that Newton's method misses."""
    is_squared = all(penalty.is_quadratic for penalty in face.problem.penalties)
    return is_squared and _has_negligible_rows(face, MAX_UNRESOLVED_GRADIENT)


def _has_negligible_rows(face: Face, max_gradient: float) -> bool:
    """Return whether a single term has spread weights and a row gradient under `max_gradient` allowances."""
    problem = face.problem
    if len(problem.penalties) != 1 or isinstance(penalty := problem.penalties[0], GroupPenalty):
        return False
    D = penalty.operator
    if problem.design.has_full_column_rank or not D.shape[0] or D.weight_ratio <= MAX_WEIGHT_RATIO:
        return False
    if not any(face.iterate.lam):
        return True
    row_sums = D.abs_matvec(np.ones(D.shape[1]))
    subgradients = D.abs_matvec(problem.quadratic.reference_scale) if penalty.is_quadratic else 1.0
    allowance = face.error_bounds.compute_tangent_tolerance(CERTIFIED_TOLERANCE)
    row_gradients = face.iterate.lam[0] * subgradients * row_sums**2
    return bool((row_gradients < max_gradient * D.abs_matvec(allowance)).any())


def _minimize_weighted_norm(face: Face) -> Array:
    """Apply the rule to a single L1 or squared term with widely spread weights.

    At any lam, the minimizers are the coefficients of least norm among those with the optimal fitted values.
    """
    problem = face.problem
    (penalty,) = problem.penalties
    if penalty.has_kink and not face.iterate.lam[0] and problem.design.p > problem.design.n:
        face = _find_sparse_minimizer(face)
    iterate = face.iterate.copy()
    iterate.lam[0] = 0.0
    iterate.active_masks[0] = penalty.get_unbounded_mask()
    iterate.duals[0] = np.zeros_like(iterate.duals[0])
    unpenalized = Face(problem, Hyperparameters.make_unpenalized(1), iterate)
    selected = unpenalized
    if penalty.has_kink:
        selected = minimize_in_tiers(unpenalized, penalty.operator.matrix, is_squared=False)
    return _minimize_squares(selected, [penalty.operator], may_be_unique=selected is not unpenalized)


def _find_sparse_minimizer(face: Face) -> Face:
    """Return a minimizer at lam = 0 with the zeros of a fit at a small lam, or else `face`.

    The weights that the last segment of the path uses are unknown, so lam descends through their range.
    """
    lam_fraction = WARM_START_FRACTION * face.problem.penalties[0].operator.weight_ratio
    while lam_fraction >= LAST_SEGMENT_FRACTIONS[-1]:
        with suppress(SolveError):
            last_segment, path_end = _extend_last_segment(face, [0], lam_fraction)
            if path_end.iterate.active_masks[0][last_segment.iterate.active_masks[0]].all():
                return path_end
        lam_fraction *= LAM_DESCENT_FACTOR
    return face


def move_to_minimizer(face: Face, coef: Array) -> Face:
    """Return the optimal face of `coef`, another minimizer of the face's problem."""
    problem = face.problem
    coef_scale = problem.quadratic.compute_coefficient_scale(coef)
    error_bound = ZERO_ROW_TOLERANCE * coef_scale
    active_masks = []
    for block in problem.row_blocks:
        rows = block.operator.matvec(coef)
        subgradient = (
            block.get_bound_side(rows) if isinstance(block, Constraints) else block.compute_subgradient(rows)
        )
        threshold = block.compute_group_norms(block.operator.abs_matvec(error_bound))
        active_masks.append(block.compute_slack(rows, subgradient) <= threshold)
    candidate = face.iterate.to_candidate()._replace(coef=coef, active_masks=active_masks)
    moved = refine_candidate(problem, face.hyperparameters, candidate, is_converged=True)
    select_min_multipliers(moved)
    previous_scale = problem.quadratic.compute_coefficient_scale(face.iterate.coef)[0]
    # The refinement may undo the move, which must end the recursion.
    moved_scale = max(coef_scale[0], problem.quadratic.compute_coefficient_scale(moved.iterate.coef)[0])
    return select_minimizer(moved) if previous_scale > MAX_SHRINKAGE * moved_scale > 0 else moved


def _interpolate_gaps(face: Face) -> Array | None:
    """Return the minimizer of least ||D b||² for an L1 signal, or None for other models.

    Only the points of weight 0 can move. Most are fixed by a strongly active row, or share no row with
    another such point, and then the problem is a clipped quadratic in one variable.
    """
    problem = face.problem
    iterate = face.iterate
    term_count = len(problem.penalties)
    blocks = zip(problem.penalties, iterate.lam)
    is_plain_l1 = term_count > 0 and all(
        isinstance(block, L1Penalty) and 0 < lam < np.inf for block, lam in blocks
    )
    if not (isinstance(problem.quadratic, SignalModel) and is_plain_l1):
        return None
    if term_count > 1 and None in face.hyperparameters.lam:
        return None
    p = problem.design.p
    D, row_values, signs, is_fixed_row = _stack_sign_conditions(face)
    is_penalized = np.arange(len(signs)) < sum(penalty.operator.shape[0] for penalty in problem.penalties)
    is_free = problem.design.column_norms == 0
    rows = np.repeat(np.arange(len(row_values)), np.diff(D.indptr))
    columns = D.indices
    entries = D.data
    for pass_index in range(GAP_ELIMINATION_PASSES + 1):
        if pass_index:
            is_free[columns[is_fixed_row[rows] & (np.bincount(rows)[rows] == 1)]] = False
        is_kept = is_free[columns]
        rows = rows[is_kept]
        columns = columns[is_kept]
        entries = entries[is_kept]
    curvatures = np.bincount(columns, entries * entries * is_penalized[rows], p)
    if not curvatures[is_free].all():
        return None
    slacks = np.maximum(signs * row_values, 0)
    gradient = np.bincount(columns, entries * (row_values * is_penalized)[rows], p)
    step = np.zeros(p)
    step[is_free] = -gradient[is_free] / curvatures[is_free]
    max_steps = slacks[rows] / np.abs(entries)
    lower = np.full(p, -np.inf)
    upper = np.full(p, np.inf)
    np.maximum.at(
        lower, columns, np.where(is_fixed_row[rows] | (signs[rows] * entries > 0), -max_steps, -np.inf)
    )
    np.minimum.at(
        upper, columns, np.where(is_fixed_row[rows] | (signs[rows] * entries < 0), max_steps, np.inf)
    )
    coef = iterate.coef + step.clip(lower, upper)
    coupled_columns = np.unique(columns[np.bincount(rows)[rows] > 1])
    if not len(coupled_columns):
        return coef
    rows = np.unique(rows[np.isin(columns, coupled_columns)])
    A = sp.diags_array(np.where(is_fixed_row, 1.0, signs)[rows]) @ D[rows][:, coupled_columns]
    constraints = stack_constraints([(A, -slacks[rows], np.where(is_fixed_row[rows], 0.0, np.inf))])
    loss_mask = is_penalized[rows]
    subproblem = Problem(QuadraticModel(A[loss_mask], -slacks[rows][loss_mask]), (), constraints)
    warm_start = make_zero_candidate(subproblem) if len(coupled_columns) <= MAX_COLD_START_COLUMNS else None
    subproblem_face = solve_auxiliary_problem(subproblem, Hyperparameters.make_unpenalized(0), warm_start)
    if not is_provably_unique(subproblem_face):
        return None
    coef[coupled_columns] = iterate.coef[coupled_columns] + subproblem_face.iterate.coef
    return coef


def _stack_sign_conditions(face: Face) -> tuple[Matrix, Array, Array, Array]:
    """Return the rows of the L1 terms and of each finite bound, their values and signs, and the fixed rows.

    At every minimizer, each value has its sign or is 0. A bound's value is measured from that bound.
    """
    problem = face.problem
    iterate = face.iterate
    fixed_masks = find_strongly_active_rows(face)
    duals = iterate.to_candidate().duals or []
    blocks = [
        (term.operator.matrix, iterate.compute_rows(problem, k), np.sign(duals[k]), fixed_masks[k])
        for k, term in enumerate(problem.penalties)
    ]
    if (constraints := problem.constraints) is not None:
        values = constraints.operator.matvec(iterate.coef)
        for sign, limits in (1.0, constraints.lower), (-1.0, constraints.upper):
            rows = np.flatnonzero(np.isfinite(limits))
            fixed_mask = fixed_masks[-1][rows]
            distances = np.where(fixed_mask, 0.0, (values - limits)[rows])
            blocks.append(
                (constraints.operator.matrix[rows], distances, np.full(len(rows), sign), fixed_mask)
            )
    matrices, row_values, signs, masks = zip(*blocks)
    return (
        sp.vstack(matrices, "csr"),
        np.concatenate(row_values),
        np.concatenate(signs),
        np.concatenate(masks),
    )


def _has_negligible_lam(face: Face) -> bool:
    """Return whether a single term's lam is so near rounding error that its duals can show false ties."""
    lam = face.hyperparameters.lam
    if len(lam) != 1 or not lam[0]:
        return False
    row_sizes = np.abs(face.iterate.subgradients[0]) + face.iterate.active_masks[0]
    term_scale = lam[0] * face.problem.penalties[0].operator.abs_rmatvec(row_sizes)
    allowance = face.error_bounds.compute_tangent_tolerance(CERTIFIED_TOLERANCE)
    return compute_error_ratio(term_scale, allowance) < MAX_NEGLIGIBLE_LAM


def _solve_on_last_segment(face: Face) -> Face | None:
    """Return the optimum if it lies on the face on which the path ends, and otherwise None."""
    with suppress(SolveError):
        unpenalized = refine_candidate(
            face.problem,
            Hyperparameters.make_unpenalized(1),
            Candidate(face.iterate.coef, [0.0]),
            is_converged=True,
        )
        path_end = select_minimizer(unpenalized).iterate
        optimum = refine_candidate(
            face.problem,
            face.hyperparameters,
            path_end.to_candidate(),
            is_converged=True,
            max_rounds=MAX_LAST_SEGMENT_ROUNDS,
        )
        if np.array_equal(optimum.iterate.active_masks[0], path_end.active_masks[0]):
            return optimum
    return None


def minimize_norms(face: Face, term_indices: Sequence[int]) -> Face:
    """Return the face of a minimizer with the least sum of these terms' norms."""
    # The loss is constant on the minimizers, and only sets the scale of the tolerances.
    problem, hyperparameters = restrict_to_minimizers(face, face.problem.quadratic)
    # The minimum of a single norm is within its radius.
    constrained_count = len(problem.penalties) if len(face.problem.penalties) > 1 else 0
    penalties = problem.penalties[:constrained_count] + tuple(
        face.problem.penalties[index] for index in term_indices
    )
    lam = (None,) * constrained_count + (compute_reference_lam(face, term_indices),) * len(term_indices)
    radius = hyperparameters.radius[:constrained_count] + (None,) * len(term_indices)
    problem = replace(problem, penalties=penalties)
    if _is_large_l1_table(face.problem):
        return solve_auxiliary_problem(problem, Hyperparameters(lam, radius), solver="auto")
    # A table's minimizers differ by shifts of its factors, so the current one is a few steps from the answer.
    warm_start = Candidate(face.iterate.coef, [0.0] * len(lam)) if problem.design.factor_columns else None
    is_subset = len(term_indices) < len(face.problem.penalties)
    if warm_start is None and (is_subset or any(penalty.is_curved for penalty in penalties)):
        with suppress(SolveError):
            if _has_structured_path_end(face.problem) and not any(face.iterate.lam):
                _, near_end = _extend_last_segment(face, term_indices, WARM_START_FRACTION)
                warm_start = Candidate(near_end.iterate.coef, [0.0] * len(lam))
    return solve_auxiliary_problem(
        problem, Hyperparameters(lam, radius), warm_start, feasible_coef=face.iterate.coef
    )


def _is_large_l1_table(problem: Problem) -> bool:
    """Return whether the least norm over the minimizers suits the interior-point method.

    From another minimizer, the active-set method would take about one round for each level.
    """
    return _is_tall_table(problem) and not _has_groups(problem) and not is_small(problem)


def _is_tall_table(problem: Problem) -> bool:
    """Return whether X has factors and no more columns than rows, so that its null space is small."""
    return bool(problem.design.factor_columns) and problem.design.p <= problem.design.n


def _has_groups(problem: Problem) -> bool:
    return any(penalty.is_curved and penalty.has_kink for penalty in problem.penalties)


def compute_reference_lam(face: Face, term_indices: Sequence[int]) -> float:
    """Return the lam at which these terms add ||y||² to the objective."""
    norm_sum = sum(face.iterate.compute_norm(face.problem, index) for index in term_indices)
    y_norm = face.problem.quadratic.y_norm
    return y_norm**2 / norm_sum if y_norm and norm_sum else 1.0


def _has_structured_path_end(problem: Problem) -> bool:
    """Return whether a structured solver at a tiny lam is quicker than CVXPY on the set of minimizers."""
    return not (problem.constraints or isinstance(problem.quadratic, SignalModel) or is_small(problem))


def _extend_last_segment(face: Face, term_indices: Sequence[int], lam_fraction: float) -> tuple[Face, Face]:
    """Return the optimum at a tiny lam on these terms, and the minimizer at lam = 0 refined from it."""
    problem = face.problem
    term_count = len(problem.penalties)
    tiny_lam = lam_fraction * compute_reference_lam(face, term_indices)
    lam = tuple(tiny_lam if index in term_indices else 0.0 for index in range(term_count))
    last_segment = solve_auxiliary_problem(problem, Hyperparameters(lam, (None,) * term_count), solver="auto")
    candidate = Candidate(last_segment.iterate.coef, face.iterate.lam, last_segment.iterate.active_masks)
    return last_segment, refine_candidate(problem, face.hyperparameters, candidate)


def _find_path_end(face: Face, lam_fraction: float) -> Face | None:
    """Minimize the sum of L1 norms of a large problem with a structured solver, or return None.

    If the face at a tiny lam keeps its signs down to lam = 0, the path ends on it.
    """
    problem = face.problem
    if any(penalty.is_curved for penalty in problem.penalties) or _is_large_l1_table(problem):
        return None
    if problem.constraints or is_small(problem):
        return None
    is_signal = isinstance(problem.quadratic, SignalModel)
    try:
        last_segment, path_end = _extend_last_segment(face, range(len(problem.penalties)), lam_fraction)
        reversed_masks = _find_reversed_rows(last_segment, path_end)
        for _ in range(MAX_SIGN_REPAIRS if is_signal else 0):  # steps leave free gap values unchanged
            if not any(map(np.any, reversed_masks)):
                break
            iterate = path_end.iterate
            masks = [active | reverse for active, reverse in zip(iterate.active_masks, reversed_masks)]
            candidate = Candidate(iterate.coef, iterate.lam, masks)
            path_end = refine_candidate(problem, face.hyperparameters, candidate, max_rounds=1)
            reversed_masks = _find_reversed_rows(last_segment, path_end)
    except SolveError:
        return None
    if any(path_end.iterate.lam) or any(map(np.any, reversed_masks)):
        return None
    if is_signal:
        return _interpolate_path_end(last_segment, path_end)
    return path_end if _is_segment_unique(last_segment) else None


def _find_reversed_rows(last_segment: Face, path_end: Face) -> list[Array]:
    """Return, for each term, the mask of the non-zero rows whose sign differs from that on `last_segment`."""
    masks = []
    for index, subgradient in enumerate(last_segment.iterate.subgradients):
        rows = path_end.iterate.compute_rows(path_end.problem, index)
        masks.append((rows * subgradient <= 0) & (rows != 0))
    return masks


def _interpolate_path_end(last_segment: Face, path_end: Face) -> Face | None:
    """Apply step 2 to a signal's minimizers of least norm, which the duals on the last segment determine."""
    problem = path_end.problem
    iterate = replace(last_segment.iterate.copy(), coef=path_end.iterate.coef)
    coef = _interpolate_gaps(Face(problem, last_segment.hyperparameters, iterate))
    if coef is None:
        return None
    min_norm, norm = (
        sum(penalty.compute_value(penalty.operator.matvec(b)) for penalty in problem.penalties)
        for b in (path_end.iterate.coef, coef)
    )
    # At a tiny lam, rounding errors in the duals can show false ties, which would increase the norm.
    return move_to_minimizer(path_end, coef) if norm <= min_norm * (1 + NORM_TOLERANCE) else None


def _is_segment_unique(face: Face) -> bool:
    """Test uniqueness on the face, if necessary at a larger lam, where the duals are more accurate."""
    active_masks = face.iterate.active_masks
    with suppress(SolveError):
        for _ in range(MAX_LAM_INCREASES):
            if is_provably_unique(face):
                return True
            lam = tuple(LAM_INCREASE_FACTOR * value for value in face.iterate.lam)
            candidate = Candidate(face.iterate.coef, lam, active_masks)
            hyperparameters = face.hyperparameters._replace(lam=lam)
            face = refine_candidate(face.problem, hyperparameters, candidate, max_rounds=1)
            if not all(map(np.array_equal, face.iterate.active_masks, active_masks)):
                break
    return False


def _find_curved_path_end(face: Face) -> Face | None:
    """Minimize the sum of norms of a large problem with groups by a structured solver, or return None.

    This is the method of multipliers for X b = f, where f is the optimal fitted values. Each step solves the
    penalized form at a small lam, and adds f - X b to the response.
    """
    problem = face.problem
    if not _has_groups(problem) or not _has_structured_path_end(problem) or _is_tall_table(problem):
        return None
    quadratic = problem.quadratic
    term_count = len(problem.penalties)
    lam = WARM_START_FRACTION * compute_reference_lam(face, range(term_count))
    hyperparameters = Hyperparameters((lam,) * term_count, (None,) * term_count)
    fitted = quadratic.compute_fitted(face.iterate.coef)
    response = fitted
    warm_start = None
    with suppress(SolveError):
        for _ in range(MAX_MULTIPLIER_UPDATES):
            shifted = replace(problem, quadratic=QuadraticModel.from_design(problem.design, response))
            optimum = _solve_multiplier_step(shifted, hyperparameters, warm_start)
            residual = fitted - quadratic.compute_fitted(optimum.iterate.coef)
            if problem.design.compute_norm(residual) <= FITTED_TOLERANCE * quadratic.y_norm:
                return move_to_minimizer(face, optimum.iterate.coef) if is_provably_unique(optimum) else None
            response = response + residual
            warm_start = optimum.iterate.to_candidate()
    return None


def _solve_multiplier_step(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None
) -> Face:
    """Return the optimal face. A solver that converges on a wide X is much faster than the refinement."""
    if not is_small(problem):
        candidate = next(iter_candidates(problem, hyperparameters, "auto", warm_start)).candidate
        if candidate is not None and candidate.is_converged:
            face = build_unrefined_face(problem, hyperparameters, candidate)
            if face is not None:
                return face
    return solve_auxiliary_problem(problem, hyperparameters, warm_start, "auto")


def _minimize_coefficient_norm(face: Face) -> Array:
    """Return the minimizer with the least ||b||."""
    if is_wide_ridge(face.problem) and not any(face.iterate.lam):
        quadratic = face.problem.quadratic
        min_norm_coef = solve_min_norm(quadratic, quadratic.compute_fitted(face.iterate.coef))
        if min_norm_coef is not None:
            return min_norm_coef
    coef = face.iterate.coef
    problem, hyperparameters = restrict_to_minimizers(face, SignalModel(np.zeros(len(coef))))
    constraints = problem.constraints
    if constraints is not None and not problem.penalties and (constraints.lower == constraints.upper).all():
        A = constraints.operator.matrix
        if isinstance(constraints.operator, SparseOperator) and 2 * A.shape[0] + MIN_NULL_SPACE_EXCESS < len(
            coef
        ):
            # The null space of so few equations is large, so project the coefficients onto their row space.
            is_dense = 4 * A.nnz > np.prod(A.shape)
            projection = Problem(QuadraticModel(A.T.toarray() if is_dense else A.T, coef), ())
            projection_face = solve_auxiliary_problem(
                projection, hyperparameters, make_zero_candidate(projection)
            )
            return projection.quadratic.compute_fitted(projection_face.iterate.coef)
    warm_start = Candidate(coef, [0.0] * len(hyperparameters.lam))
    return solve_auxiliary_problem(problem, hyperparameters, warm_start).iterate.coef
