"""The valid multipliers at an optimum: the minimum in the order of the terms, and each term's interval.

A multiplier is unique unless its radius is 0, or the constrained norms have dependent gradients on the face.
"""

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.optimality.dual_recovery import DualRecovery
from l1forms.optimality.face import Face
from l1forms.optimality.multiplier_set import MAX_SIMPLEX_ROWS, MultiplierSet, is_shape_constrained_trend
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.problem.tolerances import ACCEPTABLE_TOLERANCE, compute_error_ratio
from l1forms.utils.typing import Array

RESCALING_FACTOR = 1e-4  # a multiplier that decreases by more is computed again, in its new unit
MAX_RESCALINGS = 10
BACKTRACKING_FRACTIONS = np.logspace(-13, 0, 14)
MAX_BACKTRACKING_ERROR = 1e-6  # relative, of a multiplier
INTERVAL_TOLERANCE = 1e-9  # relative; an end of an interval that is this close to lam equals lam


def solve_fused_graph(problem: Problem, hyperparameters: Hyperparameters, coef: Array) -> Face | None:
    """Return the optimal face with its minimum multiplier, if the only block is a large graph of radius 0.

    Every row is then active, so no duals are needed before those of minimal max |u|.
    """
    if hyperparameters.radius != (0,) or problem.constraints is not None:
        return None
    penalty = problem.penalties[0]
    D = penalty.operator
    row_count, column_count = D.shape
    if not (isinstance(penalty, L1Penalty) and isinstance(D, GraphOperator) and penalty.fixed_mask is None):
        return None
    if row_count < max(MAX_SIMPLEX_ROWS, column_count + 1):  # fewer rows may be independent
        return None
    from l1forms.solvers.total_variation.lam_max import minimize_max_dual

    zeros = np.zeros(row_count)
    iterate = Iterate(coef, [np.inf], [np.ones(row_count, bool)], [zeros], [zeros])
    face = Face(problem, hyperparameters, iterate)
    face.minimize_objective()
    iterate.lam = [0.0]
    allowance = face.error_bounds.compute_tangent_tolerance(ACCEPTABLE_TOLERANCE)
    if compute_error_ratio(face.loss_gradient, allowance) > 1:
        duals = minimize_max_dual(D, zeros, -face.loss_gradient)
        assert duals is not None
        iterate.duals = [duals]
        iterate.lam = [float(max(duals.max(), -duals.min()))]
    return face


def select_min_multipliers(face: Face) -> None:
    """Set the face's iterate to the lexicographically smallest valid multipliers, with their duals."""
    iterate = face.iterate
    radii = face.hyperparameters.radius
    tight_terms = _find_tight_terms(face)
    if not tight_terms or (len(face.problem.row_blocks) == 1 and radii[0]):
        return
    zero_radius_terms = [index for index in tight_terms if radii[index] == 0]
    for index in zero_radius_terms:
        if face.problem.penalties[index].has_kink:
            iterate.lam[index] = _compute_max_dual(face, index)
    for index in zero_radius_terms:  # a gradient that is only rounding error needs no multiplier
        if iterate.lam[index] > 0 and not is_shape_constrained_trend(face.problem):
            trial = iterate.copy()
            trial.lam[index] = 0.0
            _accept_if_valid(face, trial)
    for _ in range(MAX_RESCALINGS):
        multiplier_set = MultiplierSet(face, [index for index in tight_terms if iterate.lam[index] < np.inf])
        if multiplier_set.is_trivial:
            return
        start = iterate.copy()
        minimum = multiplier_set.find_minimum()
        # The program's accuracy is relative to the start, so a far smaller answer only gives the next start.
        is_inaccurate = any(0 < new < RESCALING_FACTOR * old for old, new in zip(start.lam, minimum.lam))
        if not is_inaccurate and _backtrack_to_valid(face, minimum, start):
            return
        if not _accept_if_valid(face, _interpolate_iterates(minimum, start, RESCALING_FACTOR)):
            break
    raise SolveError("The minimum multiplier was not found.")


def _backtrack_to_valid(face: Face, minimum: Iterate, start: Iterate) -> bool:
    """Accept the valid multipliers nearest to `minimum`, which may be slightly infeasible."""
    changes = [abs(old - new) / max(old, new) for old, new in zip(start.lam, minimum.lam) if old != new]
    fractions = BACKTRACKING_FRACTIONS[
        BACKTRACKING_FRACTIONS * max(changes, default=0.0) <= MAX_BACKTRACKING_ERROR
    ]
    zero_radius_terms = [index for index, radius in enumerate(face.hyperparameters.radius) if radius == 0]
    for fraction in 0.0, *fractions:
        trial = _interpolate_iterates(minimum, start, fraction)
        trial.lam = [lam if min_lam else 0.0 for lam, min_lam in zip(trial.lam, minimum.lam)]
        for (
            index
        ) in zero_radius_terms:  # every larger multiplier is valid, and `start` may have a smaller one
            raised_lam = minimum.lam[index] * (1 + min(fraction, MAX_BACKTRACKING_ERROR))
            trial.lam[index] = max(trial.lam[index], raised_lam)
        if _accept_if_valid(face, trial):
            return True
    return False


def _interpolate_iterates(first: Iterate, last: Iterate, fraction: float) -> Iterate:
    """Return the iterate with multipliers and duals at this `fraction` of the way from `first` to `last`."""
    iterate = first.copy()
    iterate.lam = [a if a == b else a + fraction * (b - a) for a, b in zip(first.lam, last.lam)]
    iterate.duals = [a + fraction * (b - a) for a, b in zip(first.duals, last.duals)]
    return iterate


def _accept_if_valid(face: Face, trial: Iterate) -> bool:
    """Copy the multipliers of `trial` to the face's iterate and return True, if feasible duals exist."""
    recovery = DualRecovery(face, trial, ACCEPTABLE_TOLERANCE)
    try:
        if _has_only_zero_duals(face, trial):
            trial.duals = [np.zeros_like(u) for u in trial.duals]
            is_valid = recovery.is_optimal(trial.duals)
        else:
            is_valid = recovery.recover_duals() is None and recovery.is_optimal(trial.duals)
    except SolveError:
        return False
    if is_valid:
        face.iterate.lam = trial.lam
        face.iterate.duals = trial.duals
    return is_valid


def _has_only_zero_duals(face: Face, iterate: Iterate) -> bool:
    problem = face.problem
    if problem.constraints is not None or any(iterate.lam):
        return False
    return not any(penalty.get_unbounded_mask().any() for penalty in problem.penalties)


def compute_lam_interval(face: Face, term_index: int) -> tuple[float, float]:
    """Return the minimum and maximum valid multiplier of a term that the face constrains."""
    lam = face.iterate.lam[term_index]
    tight_terms = _find_tight_terms(face)
    if term_index not in tight_terms:
        return lam, lam
    has_zero_radius = face.hyperparameters.radius[term_index] == 0
    if has_zero_radius and face.problem.penalties[term_index].is_quadratic:
        return lam, np.inf
    multiplier_set = MultiplierSet(face, [index for index in tight_terms if face.iterate.lam[index] < np.inf])
    if multiplier_set.is_trivial:
        return (_compute_max_dual(face, term_index), np.inf) if has_zero_radius else (lam, lam)
    if not has_zero_radius and not multiplier_set.directions[term_index].any():
        return lam, lam
    low = multiplier_set.minimize_lam(term_index)
    high = np.inf if has_zero_radius else multiplier_set.maximize_lam(term_index)
    if low >= lam * (1 - INTERVAL_TOLERANCE):
        low = lam
    if high <= lam * (1 + INTERVAL_TOLERANCE):
        high = lam
    return low, high


def _find_tight_terms(face: Face) -> list[int]:
    """Return the constrained terms whose norm equals the radius."""

    def is_tight(term_index: int, radius: float) -> bool:
        if face.iterate.lam[term_index] > 0:
            return True
        slack = radius - face.iterate.compute_norm(face.problem, term_index)
        return slack <= face.error_bounds.compute_norm_tolerance(term_index, radius, ACCEPTABLE_TOLERANCE)

    return [
        index
        for index, radius in enumerate(face.hyperparameters.radius)
        if radius is not None and is_tight(index, radius)
    ]


def _compute_max_dual(face: Face, term_index: int) -> float:
    penalty = face.problem.penalties[term_index]
    dual_norms = penalty.compute_group_norms(face.iterate.duals[term_index])
    return float(dual_norms.max(initial=0, where=~penalty.get_unbounded_mask()))
