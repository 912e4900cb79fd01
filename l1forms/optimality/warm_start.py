"""Certified solutions from a candidate that is close to the optimum."""

from contextlib import suppress

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.pipeline import Solution, certify_first_attempt, solve_problem
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.registry import SolverAttempt, is_small


def solve_from_face(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate | None, solver_name: str = "path"
) -> Solution:
    """Run the active-set method from the face of `candidate`. A solver runs only if that fails."""
    if candidate is not None:
        with suppress(SolveError):
            return certify_first_attempt(problem, hyperparameters, [SolverAttempt(solver_name, candidate)])
    return solve_problem(problem, hyperparameters, warm_start=candidate)


def solve_with_warm_start(
    problem: Problem, hyperparameters: Hyperparameters, candidate: Candidate
) -> Solution:
    """Solve from a rough candidate: by the active-set method if the problem is small, else by a solver."""
    warm_start = candidate if np.isfinite(candidate.lam).all() else None
    if is_small(problem):
        return solve_from_face(problem, hyperparameters, warm_start, "face")
    return solve_problem(problem, hyperparameters, warm_start=warm_start)
