"""A grid of lam values for group terms or a separable penalty, by predictor-corrector continuation.

Between the values at which a group enters or leaves, the solution is smooth in lam. Each point starts from
the polynomial through the last solutions on its line of the grid. A corrector then solves it, and tests the
KKT conditions and uniqueness. Only a point that fails those tests goes through the pipeline. The
multiplier of a radius is found by `secant_search`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from l1forms.optimality.warm_start import solve_with_warm_start
from l1forms.paths.batch.pivoting import order_points
from l1forms.paths.batch.predictor import Predictor
from l1forms.paths.batch.secant_search import SecantSearch, estimate_lam_max
from l1forms.paths.compression import compress_problem
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import GroupPenalty, L1Penalty, SquaredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.registry import WORKING_SET
from l1forms.utils.typing import Array

MIN_POINTS = 8  # for disjoint groups; fewer are solved as fast one at a time
MAX_DENSE_COLUMNS = 1000  # for the dense Newton method
MAX_DENSE_COLUMNS_FOR_DISJOINT_GROUPS = 64  # for more, the working set is faster
MAX_DENSE_ROW_ENTRIES = 20_000  # the nonzeros of all D
SPARSE_ENTRY_COST = 8  # in an epoch, relative to an entry of the Gram matrix
MAX_DEGREE = 8  # of the extrapolation
MAX_FAILED_RADII = 2  # in succession; the larger radii are left to the pipeline


class Corrector(Protocol):
    """A solver that starts from a state: a vector that is a smooth function of lam on each face."""

    def build_state(self, candidate: Candidate) -> Array:
        """Return the state at `candidate`, which has duals unless it came from this corrector."""

    def solve_point(self, point: Hyperparameters, state: Array | None) -> Candidate:
        """Return a candidate. It `is_converged` only if it is optimal, and no tie needs to be broken."""


def can_solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> bool:
    """Return whether `solve_grid` applies, and is expected to be faster than a solve at each point."""
    if None in grid[0].lam:
        is_tall = MAX_DENSE_COLUMNS_FOR_DISJOINT_GROUPS < problem.design.p <= problem.design.n
        if (is_tall or not has_groups(problem)) and WORKING_SET.accepts_problem(problem, grid[0]):
            return False  # it updates the multiplier within its epochs
        return len(problem.penalties) == 1 and can_solve_radii(problem, len(grid))
    if not _has_corrector(problem, grid[0]):
        return False
    return len(grid) >= MIN_POINTS or not WORKING_SET.accepts_problem(problem, grid[0])


def has_groups(problem: Problem) -> bool:
    return any(isinstance(penalty, GroupPenalty) for penalty in problem.penalties)


def _has_corrector(problem: Problem, point: Hyperparameters) -> bool:
    if isinstance(problem.quadratic, SignalModel) or None in point.lam or not problem.quadratic.y_norm:
        return False
    if not has_groups(problem):  # without Newton steps, `auto` must be able to give up on the working set
        can_factorize = problem.quadratic.can_factorize(min(problem.design.n, problem.design.p))
        return can_factorize and WORKING_SET.accepts_problem(problem, point)
    return WORKING_SET.accepts_problem(problem, point) or _fits_dense_method(problem, MAX_DENSE_COLUMNS)


def _build_corrector(problem: Problem, point: Hyperparameters) -> Corrector:
    from l1forms.paths.batch.dense_groups import DenseGroupCorrector
    from l1forms.paths.batch.disjoint_groups import DisjointGroupCorrector

    is_disjoint = WORKING_SET.accepts_problem(problem, point)
    is_dense = not is_disjoint or _fits_dense_method(problem, MAX_DENSE_COLUMNS_FOR_DISJOINT_GROUPS)
    return DenseGroupCorrector(problem) if is_dense else DisjointGroupCorrector(problem)


def build_path_corrector(problem: Problem, point: Hyperparameters) -> Corrector | None:
    """Return a corrector that leaves ties to the pipeline, or None if the active-set method is as fast."""
    is_small = problem.design.p <= MAX_DENSE_COLUMNS_FOR_DISJOINT_GROUPS
    if (
        not has_groups(problem)
        or not _has_corrector(problem, point)
        or (is_small and WORKING_SET.accepts_problem(problem, point))
    ):
        return None
    return _build_corrector(replace(_compress_unless_sparse(problem), breaks_ties=False), point)


def _compress_unless_sparse(problem: Problem) -> Problem:
    """Return the sufficient statistics, unless an epoch on them costs more than one on a sparse X."""
    design = problem.design
    is_large_and_sparse = design.is_sparse and design.p > MAX_DENSE_COLUMNS
    if is_large_and_sparse and SPARSE_ENTRY_COST * design.matrix.nnz < design.p**2:
        return problem
    return compress_problem(problem) or problem


def _fits_dense_method(problem: Problem, max_columns: int) -> bool:
    return (
        problem.design.p <= max_columns
        and all(isinstance(term, L1Penalty | GroupPenalty | SquaredPenalty) for term in problem.penalties)
        and sum(D.matrix.nnz for D in problem.operators) <= MAX_DENSE_ROW_ENTRIES
    )


def solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Return the optimum at each point of `grid`, or None where every lam is 0."""
    if None in grid[0].lam:
        return solve_radii(problem, [point.radius[0] or 0.0 for point in grid])
    problem = _compress_unless_sparse(problem)
    corrector = _build_corrector(problem, grid[0])
    predictor = Predictor(MAX_DEGREE)
    lams = np.array([point.lam for point in grid], float)
    candidates: list[Candidate | None] = [None] * len(grid)
    for index in order_points(lams, list(range(len(grid)))).tolist():
        lam = lams[index].tolist()
        if not any(lam):
            continue
        candidate = corrector.solve_point(grid[index], predictor.predict_state(lam))
        if not candidate.is_converged:
            solution = solve_with_warm_start(problem, grid[index], candidate)
            candidate = solution.iterate.to_candidate()._replace(is_converged=True)
        candidates[index] = candidate
        predictor.append_state(corrector.build_state(candidate))
    return candidates


def can_solve_radii(problem: Problem, radius_count: int) -> bool:
    """Return whether `solve_radii` applies, and is expected to be faster than a solve at each radius."""
    return radius_count >= MIN_POINTS and _has_corrector(problem, _build_common_point(problem, 1.0))


def solve_radii(problem: Problem, radii: Sequence[float]) -> list[Candidate | None]:
    """Return the optimum for each of the increasing `radii` of the sum of all terms.

    It is None unless the multiplier is positive, and the corrector proves the penalized solution unique.
    """
    problem = _compress_unless_sparse(problem)
    corrector = _build_corrector(problem, _build_common_point(problem, 1.0))
    predictor = Predictor(1)  # the secant steps are too uneven for a higher degree
    latest: Candidate | None = None

    def compute_norm(lam: float) -> float:
        nonlocal latest
        latest = corrector.solve_point(_build_common_point(problem, lam), predictor.predict_state([lam]))
        predictor.append_state(corrector.build_state(latest))
        if not latest.is_converged:
            return np.nan
        return sum(term.compute_value(term.operator.matvec(latest.coef)) for term in problem.penalties)

    search = SecantSearch(compute_norm, estimate_lam_max(problem))
    candidates: list[Candidate | None] = [None] * len(radii)
    failure_count = 0
    for index, radius in enumerate(radii):
        if radius > 0 and failure_count < MAX_FAILED_RADII:
            is_found = search.find_lam(radius) is not None
            candidates[index] = latest if is_found else None
            failure_count = 0 if is_found else failure_count + 1
    return candidates


def _build_common_point(problem: Problem, lam: float) -> Hyperparameters:
    term_count = len(problem.penalties)
    return Hyperparameters((lam,) * term_count, (None,) * term_count)
