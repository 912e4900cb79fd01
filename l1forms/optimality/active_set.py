"""From a candidate to the exact optimum, by a primal active-set method that starts on the candidate's face.

Each round minimizes the objective on the current face. A row whose sign would change is activated, that is
fixed at zero. At the face's minimizer, an active row with no feasible dual is released.
"""

from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.linalg.nested_differences import NestedDifferences, get_trend_spacings, match_nested_differences
from l1forms.linalg.operator import scatter_values
from l1forms.optimality.certificate import compute_certificate
from l1forms.optimality.dual_recovery import DualRecovery
from l1forms.optimality.face import Face
from l1forms.optimality.method_of_multipliers import ProximalSolver, has_coupled_groups
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Candidate, Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import (
    ACCEPTABLE_TOLERANCE,
    ROW_TOLERANCE,
    TARGET_TOLERANCE,
    Tolerance,
    compute_error_ratio,
)
from l1forms.utils.arrays import drop_repeats
from l1forms.utils.typing import Array

BLOCK_PIVOTING_ROUNDS = 8  # later rounds activate one row at a time, and always descend
MAX_SINGLE_PIVOTING_KNOTS = 50
MIN_BLOCK_PIVOTING_CONSTRAINTS = 50  # fewer are always activated one at a time
MAX_CONSTRAINED_BLOCK_ROUNDS = 60
BASE_ROUNDS = 200
ROUNDS_PER_ROW = 5
MAX_COUNTED_ROWS = 2000  # in the limit on rounds
MAX_TRIAL_ROUNDS = 4  # on a face that is only tried
MAX_FACE_VISITS = 4
NEGLIGIBLE_ROW_FRACTION = 1e-11  # of a row's scale; a smaller row is tried at exactly zero
MAX_TRIAL_DISTANCE = 1e-11  # of the coefficients' scale, from the face on which such rows are zero
MAX_NEGLIGIBLE_PENALTY = 1e-8  # lam * radius relative to ||y||², below which lam = 0 is considered
MAX_INFEASIBILITY = 1e-7  # of an intermediate face, in the units of `Certificate.feasibility`


def refine_candidate(
    problem: Problem,
    hyperparameters: Hyperparameters,
    candidate: Candidate,
    is_converged: bool = False,
    max_rounds: int | None = None,
) -> Face:
    """Return the optimal face with its minimizer. With `is_converged`, a stationary candidate stays."""
    if has_coupled_groups(problem, hyperparameters):
        with suppress(SolveError):  # this needs a D that is conditioned well enough for normal equations
            return Face(
                problem, hyperparameters, ProximalSolver(problem, hyperparameters, candidate).solve_problem()
            )
    iterate = _build_iterate(problem, hyperparameters, candidate)
    differences = _match_shape_regression(problem, hyperparameters)
    if differences:  # the term's duals are all 0, so its zero rows would only make the active rows dependent
        iterate.active_masks[0] = np.zeros_like(iterate.active_masks[0])
    face = _find_optimal_face(
        problem, hyperparameters, iterate, is_converged, max_rounds or candidate.max_rounds
    )
    if differences:
        face = _activate_implied_rows(face, differences)
    for fraction in NEGLIGIBLE_ROW_FRACTION, 16 * ROW_TOLERANCE:  # heavy smoothing makes real rows small too
        trial = _zero_negligible_values(face, fraction)
        if trial is None:
            break
        if (
            problem.has_spline_operator
            and len(problem.row_blocks) > 1
            and not _is_near_face(problem, hyperparameters, trial)
        ):
            continue
        with suppress(SolveError):  # the small rows are not zero
            smaller = _find_optimal_face(problem, hyperparameters, trial, is_converged, MAX_TRIAL_ROUNDS)
            if (
                problem.constraints is None
                or smaller.stacked_operator.has_independent_rows
                or is_feasible(smaller)
            ):
                return smaller
    return face


def _match_shape_regression(problem: Problem, hyperparameters: Hyperparameters) -> NestedDifferences | None:
    """Return all rows of a signal without gaps that has constraints and one L1 trend at lam = 0, or None."""
    if hyperparameters.lam != (0,) or problem.constraints is None or not problem.has_spline_operator:
        return None
    (penalty,) = problem.penalties
    is_signal = isinstance(problem.quadratic, SignalModel) and problem.design.has_full_column_rank
    if not is_signal or penalty.is_curved or penalty.fixed_mask is not None:
        return None
    rows = sp.vstack([D.matrix for D in problem.operators], "csr").sorted_indices()
    return match_nested_differences(rows, get_trend_spacings(problem.operators))


def _activate_implied_rows(face: Face, differences: NestedDifferences) -> Face:
    """Return the same face, with the term's rows that the constraints at 0 imply among its active rows."""
    constraints = face.problem.constraints
    assert constraints is not None
    iterate = face.iterate
    term_mask, constraint_mask = iterate.active_masks
    is_at_zero = constraint_mask & (constraints.get_active_bounds(iterate.subgradients[1]) == 0)
    iterate.activate_rows(
        0, differences.find_implied_zeros(np.append(term_mask, is_at_zero))[: len(term_mask)], 0.0
    )
    return Face(face.problem, face.hyperparameters, iterate)


def _is_near_face(problem: Problem, hyperparameters: Hyperparameters, iterate: Iterate) -> bool:
    """Return whether the projection onto the face is a small step. Small differences can have a large sum."""
    projected_coef = Face(problem, hyperparameters, iterate.copy()).iterate.coef
    scale = problem.quadratic.compute_coefficient_scale(iterate.coef) + problem.quadratic.reference_scale
    return compute_error_ratio(projected_coef - iterate.coef, MAX_TRIAL_DISTANCE * scale.max()) <= 1


def is_feasible(face: Face) -> bool:
    """Return whether the iterate meets the constraints and is on its face. Dependent rows can conflict."""
    certificate = compute_certificate(face.problem, face.hyperparameters, face.iterate, face.basis)
    return max(certificate.feasibility, certificate.face) <= MAX_INFEASIBILITY


def build_unrefined_face(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate
) -> Face | None:
    """Return the candidate on its own face, ready for the certificate, or None if it needs refinement."""
    if 0 in hyperparameters.radius:
        return None
    iterate = _build_iterate(problem, hyperparameters, candidate)
    face = Face(problem, hyperparameters, iterate)
    if candidate.duals is None:
        if problem.has_spline_operator:
            return None
        if face.stacked_operator.has_independent_rows:
            gradient = problem.add_adjoints(iterate.compute_scaled_subgradients(), face.loss_gradient)
            iterate.duals = face.stacked_operator.solve_duals(-gradient)
        elif not DualRecovery(face, iterate, ACCEPTABLE_TOLERANCE).project_sequentially():
            return None
    return face if _zero_negligible_values(face, NEGLIGIBLE_ROW_FRACTION) is None else None


def _build_iterate(problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate) -> Iterate:
    """Return the candidate with its active set and subgradients completed from its coefficients."""
    iterate = Iterate(candidate.coef, [], [], [], [])
    masks = list(
        candidate.active_masks or [np.zeros(block.operator.shape[0], bool) for block in problem.row_blocks]
    )
    ignored_terms = _find_ignored_terms(hyperparameters)
    for index, penalty in enumerate(problem.penalties):
        if index in ignored_terms:
            masks[index] = np.zeros_like(masks[index])
        if penalty.fixed_mask is not None:
            masks[index] = masks[index] | penalty.get_unbounded_mask()
    operators = problem.get_face_operators(masks)
    for index, (block, D, active_mask) in enumerate(zip(problem.row_blocks, operators, masks)):
        rows = D.matvec(candidate.coef)
        if isinstance(block, Constraints):
            lam = 0.0
            bound_side = block.get_bound_side(rows)
            active_mask = active_mask | (bound_side == 0)
            if candidate.active_masks is None:
                active_mask |= block.compute_slack(rows, bound_side) <= 0
            subgradient = bound_side * active_mask
        else:
            radius = hyperparameters.radius[index]
            lam = _get_initial_lam(hyperparameters.lam[index], radius, candidate, index)
            if block.has_kink and radius != 0:
                if index not in ignored_terms:
                    active_mask = active_mask | block.find_zero_groups(rows)
            else:
                active_mask = np.full(len(rows), radius == 0)
            support = (~active_mask).nonzero()[0]
            subgradient = scatter_values(
                block.select_rows(support).compute_subgradient(rows[support]), support, len(rows)
            )
        iterate.lam.append(lam)
        iterate.active_masks.append(active_mask)
        iterate.subgradients.append(subgradient)
        iterate.duals.append(
            np.zeros(len(rows)) if candidate.duals is None else candidate.duals[index] * active_mask
        )
    if problem.constraints is not None:
        iterate.duals[-1] = iterate.duals[-1] * ~problem.find_redundant_constraints(iterate.active_masks)
    return iterate


def _find_ignored_terms(hyperparameters: Hyperparameters) -> list[int]:
    """Return the terms with lam = 0 beside a term that has a positive lam or a radius of 0.

    Neither the objective nor the tie-breaking rule involves them, and their zero rows would only make the
    active rows dependent.
    """
    if not any(hyperparameters.lam) and 0 not in hyperparameters.radius:
        return []
    return [index for index, lam in enumerate(hyperparameters.lam) if lam == 0]


def _get_initial_lam(lam: float | None, radius: float | None, candidate: Candidate, term_index: int) -> float:
    if lam is not None:
        return lam
    return max(float(candidate.lam[term_index]), 0.0) if radius else np.inf


def _find_optimal_face(
    problem: Problem,
    hyperparameters: Hyperparameters,
    iterate: Iterate,
    is_converged: bool,
    max_rounds: int | None,
) -> Face:
    """Run the method. Constraints that are activated together can conflict, so that result is certified."""
    run_rounds = partial(_run_rounds, problem, hyperparameters, is_converged=is_converged)
    constraint_count = 0 if problem.constraints is None else problem.constraints.user_row_count
    if not constraint_count:
        has_few_knots = max_rounds is None and _has_few_knots(problem, iterate)
        return run_rounds(iterate, 0 if has_few_knots else BLOCK_PIVOTING_ROUNDS, max_rounds)
    is_trial = max_rounds is not None and max_rounds <= MAX_CONSTRAINED_BLOCK_ROUNDS
    if constraint_count >= MIN_BLOCK_PIVOTING_CONSTRAINTS and not is_trial:
        with suppress(SolveError):
            face = run_rounds(iterate.copy(), BLOCK_PIVOTING_ROUNDS, MAX_CONSTRAINED_BLOCK_ROUNDS)
            if compute_certificate(problem, hyperparameters, face.iterate, face.basis).ok:
                return face
    return run_rounds(iterate, 0, max_rounds)


def _has_few_knots(problem: Problem, iterate: Iterate) -> bool:
    """Return whether the only block is an ill-conditioned spline with 1 to MAX_SINGLE_PIVOTING_KNOTS knots.

    One wrong sign then reverses many jumps in the full step, and block pivoting would discard their knots.
    """
    match = problem.find_spline_face(iterate.active_masks) if len(problem.row_blocks) == 1 else None
    return match is not None and 0 < len(match[1].knots) <= MAX_SINGLE_PIVOTING_KNOTS


def _run_rounds(
    problem: Problem,
    hyperparameters: Hyperparameters,
    iterate: Iterate,
    block_pivoting_rounds: int,
    max_rounds: int | None,
    *,
    is_converged: bool,
) -> Face:
    tolerance = ACCEPTABLE_TOLERANCE if is_converged else TARGET_TOLERANCE
    visit_counts = Counter[int]()
    row_count = sum(map(len, iterate.active_masks))
    round_limit = BASE_ROUNDS + ROUNDS_PER_ROW * min(row_count, MAX_COUNTED_ROWS)
    for _ in range(min(max_rounds or round_limit, round_limit)):
        face = Face(problem, hyperparameters, iterate)
        if not face.minimize_objective(block_pivoting_rounds > 0, is_converged):
            continue
        if not any(mask.any() for mask in iterate.active_masks):
            return face
        recovery = DualRecovery(face, iterate, tolerance)
        directions = recovery.recover_duals()
        if directions is None:
            return face
        block_pivoting_rounds -= 1
        key = _hash_face(iterate)
        visit_counts[key] += 1
        if visit_counts[key] > MAX_FACE_VISITS:
            break
        # On cycling, first pivot on single rows, and then accept a larger rounding error.
        if visit_counts[key] > 1:
            block_pivoting_rounds = 0
        if visit_counts[key] > 2:
            tolerance = ACCEPTABLE_TOLERANCE
        _release_rows(problem, iterate, directions)
        if (
            recovery.descent_direction is not None
        ):  # dependent rows that start at zero could block one another
            Face(problem, hyperparameters, iterate).minimize_along(recovery.descent_direction)
    raise SolveError("The active-set method did not find the optimal face.")


def _hash_face(iterate: Iterate) -> int:
    blocks = zip(iterate.active_masks, iterate.subgradients)
    return hash(b"".join(mask.tobytes() + np.sign(subgradient).tobytes() for mask, subgradient in blocks))


def _release_rows(problem: Problem, iterate: Iterate, directions: list[Array]) -> None:
    """Remove the rows with a non-zero direction from the active set, and take their subgradients from it."""
    for index, (block, direction) in enumerate(zip(problem.row_blocks, directions)):
        row_mask = block.compute_group_norms(direction) > 0
        subgradient = 0.0 if isinstance(block, Constraints) else block.compute_subgradient(direction)
        iterate.active_masks[index] = iterate.active_masks[index] & ~row_mask
        iterate.subgradients[index] = np.where(row_mask, subgradient, iterate.subgradients[index])
        iterate.duals[index] = iterate.duals[index] * ~row_mask


def _zero_negligible_values(face: Face, fraction: float) -> Iterate | None:
    """Return the iterate with its negligible rows and multipliers at zero, or None if it has none.

    At a knot, a row or a multiplier that is exactly zero is computed as rounding error.
    """
    problem = face.problem
    iterate = face.iterate
    quadratic = problem.quadratic
    coef_scale = drop_repeats(quadratic.compute_coefficient_scale(iterate.coef))
    coef_scale = coef_scale + drop_repeats(quadratic.reference_scale)
    if len(coef_scale) < problem.design.p:
        coef_scale = np.broadcast_to(coef_scale, problem.design.p)
    trial = None
    ignored_terms = _find_ignored_terms(face.hyperparameters)
    for index, (block, D) in enumerate(zip(problem.row_blocks, face.operators)):
        if index in ignored_terms:
            continue
        rows = D.matvec(iterate.coef)
        subgradient = (
            block.get_bound_side(rows) if isinstance(block, Constraints) else iterate.subgradients[index]
        )
        support = (~iterate.active_masks[index]).nonzero()[0]
        support_block = block.select_rows(support)
        threshold = fraction * support_block.compute_group_norms(D.abs_matvec(coef_scale)[support])
        is_negligible = support_block.compute_slack(rows[support], subgradient[support]) <= threshold
        if np.count_nonzero(is_negligible):
            trial = trial or iterate.copy()
            row_mask = scatter_values(is_negligible, support, len(rows))
            trial.activate_rows(index, row_mask, subgradient if block is problem.constraints else 0.0)
    for index, (lam, radius) in enumerate(zip(iterate.lam, face.hyperparameters.radius)):
        if radius and 0 < lam * radius < MAX_NEGLIGIBLE_PENALTY * quadratic.y_norm**2:
            term_gradient = lam * face.operators[index].rmatvec(iterate.subgradients[index])
            allowance = face.error_bounds.compute_tangent_tolerance(Tolerance(10 * fraction, 0.0))
            if compute_error_ratio(term_gradient, allowance) <= 1:
                trial = trial or iterate.copy()
                trial.lam[index] = 0.0
    return trial
