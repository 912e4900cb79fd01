"""Any one minimizer of a problem that arises within another computation, without tie-breaking."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.active_set import is_feasible, refine_candidate
from l1forms.optimality.face import Face
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.registry import iter_candidates, make_zero_candidate
from l1forms.utils.typing import Array

# The active-set method activates one inequality a round, so a solver is quicker for many sparse ones.
MAX_ACTIVE_SET_INEQUALITIES = 300
MAX_SPARSE_ROW_ENTRIES = 10
MAX_TRIAL_ROUNDS = 8


def solve_auxiliary_problem(
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: Candidate | None = None,
    solver: str = "clarabel",
    feasible_coef: Array | None = None,
) -> Face:
    """Return the face of any one minimizer. `warm_start` must be feasible.

    A solver's guess of the active rows can contradict the constraints. The last attempt therefore starts at
    `feasible_coef`, which by default is the feasible point that is nearest to 0.
    """
    with suppress(SolveError):
        return _solve_from_candidates(problem, hyperparameters, warm_start, solver)
    if feasible_coef is None:
        projection = replace(problem, quadratic=SignalModel(np.zeros(problem.design.p)))
        zero_lam = tuple(None if lam is None else 0.0 for lam in hyperparameters.lam)
        unpenalized = Hyperparameters(zero_lam, hyperparameters.radius)
        feasible_coef = _solve_from_candidates(projection, unpenalized, None, solver).iterate.coef
    start = Candidate(feasible_coef, [0.0] * len(problem.penalties))
    return _validate_face(refine_candidate(problem, hyperparameters, start))


def _solve_from_candidates(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None, solver: str
) -> Face:
    max_rounds = None
    use_warm_start = warm_start is not None
    constraints = problem.constraints
    if constraints and np.count_nonzero(constraints.lower < constraints.upper) > MAX_ACTIVE_SET_INEQUALITIES:
        max_rounds = MAX_TRIAL_ROUNDS
        use_warm_start &= constraints.operator.matrix.nnz >= MAX_SPARSE_ROW_ENTRIES * len(constraints.lower)
    if warm_start is not None and use_warm_start:
        with suppress(SolveError):
            return _validate_face(
                refine_candidate(problem, hyperparameters, warm_start, max_rounds=max_rounds)
            )
    for attempt in iter_candidates(problem, hyperparameters, solver):
        if attempt.candidate is not None:
            with suppress(SolveError):
                return _validate_face(refine_candidate(problem, hyperparameters, attempt.candidate))
    return _validate_face(
        refine_candidate(problem, hyperparameters, warm_start or make_zero_candidate(problem))
    )


def _validate_face(face: Face) -> Face:
    if not is_feasible(face):
        raise SolveError("The candidate's active constraints are inconsistent.")
    return face
