"""Selection of the method that traces a path."""

from contextlib import suppress
from dataclasses import replace

from l1forms.optimality.optimum import Route
from l1forms.paths import continuation, fused_chain, lars
from l1forms.paths.base import FastPathError, PathData
from l1forms.paths.compression import compress_problem, compute_omitted_loss
from l1forms.paths.homotopy.trace import trace_homotopy
from l1forms.problem.penalties import GroupPenalty, L1Penalty
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem

MIN_PATH_RCOND = 1e-6  # of the Gram matrix, for knots that are certified on the sufficient statistics


def is_piecewise_linear(problem: Problem, hyperparameters: Hyperparameters, term_index: int) -> bool:
    """Return whether the solution is piecewise linear in the lam of term `term_index`.

    That term must be L1, no group term may have a positive lam, and there must be no constraints.
    """
    if problem.constraints is not None or not isinstance(problem.penalties[term_index], L1Penalty):
        return False
    terms = zip(problem.penalties, hyperparameters.lam)
    return not any(lam and isinstance(penalty, GroupPenalty) for penalty, lam in terms)


def trace_path(
    route: Route, problem: ConvexProblem, hyperparameters: Hyperparameters, term_index: int, lam_min: float
) -> PathData:
    """Return the path of term `term_index` down to `lam_min`, with the other terms at `hyperparameters`."""
    if knots := route.trace_knots(hyperparameters, term_index, lam_min):
        return continuation.build_exact_curve(knots, term_index)
    penalty = problem.penalties[term_index]
    if isinstance(problem, Problem) and isinstance(penalty, L1Penalty) and not any(hyperparameters.lam):
        D = penalty.operator
        with suppress(FastPathError):
            if problem.constraints is None and fused_chain.is_applicable(problem.quadratic, D):
                return fused_chain.trace_fused_chain(problem.quadratic, D, term_index, lam_min)
            if lars.is_applicable(problem.quadratic, D):
                return lars.trace_lars(problem.quadratic, D, term_index, lam_min, problem.constraints)
    if not isinstance(problem, Problem) or not is_piecewise_linear(problem, hyperparameters, term_index):
        return continuation.trace_curve(route, problem, hyperparameters, term_index, lam_min)
    compressed = (
        compress_problem(problem, MIN_PATH_RCOND) if problem.quadratic.find_cheap_reduction() else None
    )
    if compressed is None:
        return trace_homotopy(problem, hyperparameters, term_index, lam_min)
    path = trace_homotopy(compressed, hyperparameters, term_index, lam_min)
    return replace(path, loss=path.loss + compute_omitted_loss(problem, compressed))
