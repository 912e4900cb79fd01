"""Solutions of one problem on a grid of hyperparameters.

Where a method of `batch` applies, it solves the points together. Where an exact path is cheap, they are
interpolated on it. The other points, and any that fail their KKT check, are solved one at a time with warm
starts.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import numpy as np

from l1forms.errors import L1FormsError, SolveError
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.optimality import pipeline
from l1forms.optimality.pipeline import Solution
from l1forms.optimality.warm_start import solve_from_face, solve_with_warm_start
from l1forms.paths import fused_chain, lars
from l1forms.paths.base import FastPathError, PathData
from l1forms.paths.batch import groups, pivoting, runs, signal, squared
from l1forms.paths.batch.grid_solutions import GridSolutions
from l1forms.paths.compression import compress_problem
from l1forms.paths.homotopy import tableau
from l1forms.paths.homotopy.tableau import MAX_INTERPRETED_ROWS
from l1forms.paths.homotopy.trace import trace_homotopy
from l1forms.paths.sensitivity import find_sensitive_points
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.registry import WORKING_SET, is_small, make_zero_candidate
from l1forms.utils import limits
from l1forms.utils.typing import Array

PATH_SOLVER_NAMES = ("auto", "native")  # the values of `solver` that allow a path method
MAX_LARS_SUPPORT = 1000  # min(n, p) up to which tracing every knot is faster than solving at each point
MIN_POINTS_PER_TABLEAU = 4  # of an elastic net; for fewer, continuation is faster
MIN_RADII_FOR_LARS = 8  # radii need the whole path
MAX_PIVOTED_WIDE_COLUMNS = 600  # of a wide lasso; for more, the screening of LARS is faster
MAX_PIVOTED_ASPECT_RATIO = 3  # the same limit, in columns per row

# Up to these sizes, active-set refinement from the previous grid point is faster than a structured method.
MAX_REFINEMENT_COLUMNS = 64
MAX_REFINEMENT_SIGNAL_LENGTH = 200
MAX_REFINEMENT_COLUMNS_WITH_DEPENDENT_ROWS = 10

type FastPath = Callable[[Problem, Sequence[Hyperparameters]], Iterable[Candidate | None]]


def iter_coef_batches(
    problem: Problem, grid: Sequence[Hyperparameters], solver: str, batch_size: int
) -> Iterator[Array]:
    """Yield matrices with a row for each point, whose predictions equal those of a separate solve."""
    candidates = _iter_candidates(problem, grid, solver, _solve_on_short_path)
    grid_coefs = _complete_coefs(problem, grid, solver, candidates)
    for start in range(0, len(grid), batch_size):
        points = grid[start : start + batch_size]
        if isinstance(candidates, GridSolutions):
            coefs = candidates.coefs[start : start + batch_size]
        else:
            coefs = np.array(list(islice(grid_coefs, len(points))))
        for index in find_sensitive_points(problem, points, coefs):
            coefs[index] = pipeline.solve_problem(problem, points[index], solver).coef
        yield coefs


def iter_grid_coefs(problem: Problem, grid: Sequence[Hyperparameters], solver: str) -> Iterator[Array]:
    """Yield the optimal coefficients at each point of `grid`."""
    candidates = _iter_candidates(problem, grid, solver, _solve_on_short_path)
    return _complete_coefs(problem, grid, solver, candidates)


def _complete_coefs(
    problem: Problem, grid: Sequence[Hyperparameters], solver: str, candidates: Iterable[Candidate | None]
) -> Iterator[Array]:
    """Yield the coefficients of each checked candidate, and solve the other points."""
    sequence = None
    slack: Solution | None = None  # a solution on which the radius of a single term has no effect
    has_candidate = False
    for point, candidate in zip(grid, candidates):
        if candidate is not None:
            has_candidate = True
            yield (
                candidate.coef if candidate.is_converged else solve_from_face(problem, point, candidate).coef
            )
            continue
        radius = point.radius[0] if len(point.radius) == 1 else None
        sequence = sequence or _WarmStartSequence(compress_problem(problem) or problem, solver)
        if radius and has_candidate and slack is None:  # a solver would search for lam all the way to 0
            with suppress(SolveError):
                slack = sequence.solve_point(Hyperparameters.make_unpenalized(1))
        if radius and slack is not None and slack.compute_norm(0) <= radius:
            yield slack.coef
            continue
        solution = sequence.solve_point(point)
        if radius and solution.get_lam(0) == 0:
            slack = solution
        yield solution.coef


def iter_grid_solutions(problem: Problem, grid: Sequence[Hyperparameters], solver: str) -> Iterator[Solution]:
    """Yield a solution at each point of `grid`, certified on the uncompressed data."""
    sequence = _WarmStartSequence(problem, solver)
    for point, candidate in zip(grid, _iter_candidates(problem, grid, solver)):
        yield sequence.solve_point(point) if candidate is None else solve_from_face(problem, point, candidate)


def solve_grid_point(
    problem: Problem, hyperparameters: Hyperparameters, neighbor: Solution | None, solver: str
) -> Solution:
    """Solve one problem of a sequence, with a warm start from `neighbor`.

    A sequence amortizes the start-up cost of a structured solver, so one is used at smaller sizes than for a
    single solve.
    """
    if solver in PATH_SOLVER_NAMES:
        signs = neighbor.iterate.subgradients[0] if neighbor is not None and problem.penalties else None
        grid = [hyperparameters]
        candidates = signal.solve_grid(problem, grid, signs) or _solve_by_runs(problem, grid)
        if candidate := next(iter(candidates), None):
            return solve_from_face(problem, hyperparameters, candidate)
    warm_start = None
    if neighbor is not None and np.isfinite(neighbor.iterate.lam).all():
        warm_start = neighbor.iterate.to_candidate()
    if solver != "auto" or not is_small(problem):
        return pipeline.solve_problem(problem, hyperparameters, solver, warm_start)
    p = problem.design.p
    row_count = sum(block.operator.shape[0] for block in problem.row_blocks)
    is_long_signal = isinstance(problem.quadratic, SignalModel) and p > MAX_REFINEMENT_SIGNAL_LENGTH
    has_dependent_rows = row_count > p > MAX_REFINEMENT_COLUMNS_WITH_DEPENDENT_ROWS
    if (
        is_long_signal
        or has_dependent_rows
        or (p > MAX_REFINEMENT_COLUMNS and WORKING_SET.accepts_problem(problem, hyperparameters))
    ):
        with suppress(L1FormsError):
            return pipeline.solve_problem(problem, hyperparameters, "native", warm_start)
    return solve_with_warm_start(problem, hyperparameters, warm_start or make_zero_candidate(problem))


def _get_single_l1_operator(problem: Problem) -> Operator | None:
    """Return D if the problem has one L1 term and no other terms or constraints."""
    if len(problem.row_blocks) == 1 and isinstance(problem.row_blocks[0], L1Penalty):
        return problem.row_blocks[0].operator
    return None


def _iter_candidates(
    problem: Problem, grid: Sequence[Hyperparameters], solver: str, fallback: FastPath | None = None
) -> Iterable[Candidate | None]:
    """Return the candidates of the batch methods and paths, and None for the other points.

    A candidate that `is_converged` is checked. `fallback` runs only if no point has a candidate. A
    `GridSolutions` is returned only if it has every point.
    """
    candidates: list[Candidate | None] = [None] * len(grid)
    if solver not in PATH_SOLVER_NAMES or not grid:
        return candidates
    if signal_candidates := signal.solve_grid(problem, grid):
        return signal_candidates
    if not isinstance(problem.quadratic, SignalModel):  # a long signal is solved one point at a time
        limits.check_size_limit(
            limits.STORED_ENTRIES,
            len(grid) * problem.design.p,
            "The fits on the grid",
            "Give fewer grid values.",
        )
    indices: Sequence[int] = range(len(grid))
    for solve_points in _list_fast_paths(problem, grid):
        is_whole_grid = len(indices) == len(grid)
        solutions = solve_points(problem, grid if is_whole_grid else [grid[i] for i in indices])
        if is_whole_grid and isinstance(solutions, GridSolutions) and solutions.is_solved.all():
            return solutions
        if solutions:
            for index, candidate in zip(indices, solutions):
                candidates[index] = candidate
            if not (indices := [index for index in indices if candidates[index] is None]):
                break
    if fallback and not any(candidates):
        return fallback(problem, grid) or candidates
    return candidates


def _list_fast_paths(problem: Problem, grid: Sequence[Hyperparameters]) -> list[FastPath]:
    """Return the methods in order of expected speed. Each returns an empty list if it does not apply."""
    if groups.has_groups(problem):
        return [_solve_by_continuation]
    design = problem.design
    norm_operators = [penalty.operator for penalty in problem.penalties if penalty.has_kink]
    is_lasso = bool(norm_operators) and all(isinstance(D, SelectionOperator) for D in norm_operators)
    is_wide = design.p > max(design.n, MAX_PIVOTED_WIDE_COLUMNS * is_lasso)
    if None in grid[0].lam and is_wide and runs.can_solve_grid(problem, grid):
        return [_solve_by_runs]  # the radii that it leaves have no multiplier, and share one solution
    if is_lasso and design.p > MAX_INTERPRETED_ROWS:
        if design.p > max(MAX_PIVOTED_ASPECT_RATIO * design.n, MAX_PIVOTED_WIDE_COLUMNS):
            return [_solve_by_runs, _solve_by_lars, _solve_by_continuation]
        if len(grid) == 1:
            return [_solve_by_pivoting]  # the others are slower than the working-set solver
        if pivoting.count_points_per_hessian(problem, grid) < MIN_POINTS_PER_TABLEAU:
            return [_solve_by_continuation, _solve_by_pivoting]
        return [_solve_by_pivoting, _solve_by_tableau, _solve_by_lars, _solve_by_continuation]
    if len(norm_operators) > 1 and sum(D.shape[0] for D in norm_operators) > MAX_INTERPRETED_ROWS:
        return [_solve_by_runs, _solve_by_pivoting, _solve_by_tableau]  # the last restarts on each line
    return [_solve_squared_term, _solve_by_tableau, _solve_by_runs, _solve_by_lars, _solve_by_pivoting]


def _solve_squared_term(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    return squared.solve_grid(problem, grid) if squared.can_solve_grid(problem, grid) else []


def _solve_by_continuation(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    return groups.solve_grid(problem, grid) if groups.can_solve_grid(problem, grid) else []


def _solve_by_runs(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    return runs.solve_grid(problem, grid) if runs.can_solve_grid(problem, grid) else []


def _solve_by_pivoting(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    return pivoting.solve_grid(problem, grid) if pivoting.can_solve_grid(problem, grid) else []


def _solve_by_tableau(problem: Problem, grid: Sequence[Hyperparameters]) -> Iterable[Candidate | None]:
    compressed = compress_problem(problem) if problem.constraints is None else None
    if compressed is None or not tableau.can_solve_grid(compressed, grid[0]):
        return []
    return tableau.solve_grid(compressed, grid)


def _solve_by_lars(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    D = _get_single_l1_operator(problem)
    if D is None or not lars.is_applicable(problem.quadratic, D):
        return []
    design = problem.design
    if None in grid[0].lam and len(grid) < MIN_RADII_FOR_LARS:
        return []
    if isinstance(D, ChainOperator) and None not in grid[0].lam:
        return []  # the cumulative sums of the columns lose digits that `runs` keeps
    if design.p > MAX_REFINEMENT_COLUMNS and min(design.n, design.p) <= MAX_LARS_SUPPORT:
        with suppress(FastPathError):
            path = lars.trace_lars(problem.quadratic, D, 0, _get_min_lam(grid))
            return _interpolate_path(path, grid)
    return []


def _solve_on_short_path(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Trace the path of a D with few rows: it has few knots, and a knot costs less than a solve."""
    D = _get_single_l1_operator(problem)
    if D is None:
        return []
    with suppress(FastPathError):
        if D.shape[1] < signal.MIN_POINT_COUNT and fused_chain.is_applicable(problem.quadratic, D):
            path = fused_chain.trace_fused_chain(problem.quadratic, D, 0, _get_min_lam(grid))
            return _interpolate_path(path, grid)
    if D.shape[0] <= len(grid):
        with suppress(SolveError):
            unpenalized = Hyperparameters.make_unpenalized(1)
            path = trace_homotopy(compress_problem(problem) or problem, unpenalized, 0, _get_min_lam(grid))
            return _interpolate_path(path, grid)
    return []


def _get_min_lam(grid: Sequence[Hyperparameters]) -> float:
    """Return the lam down to which the path of a single term is needed. A grid of radii needs all of it."""
    return min(point.lam[0] or 0.0 for point in grid)


def _interpolate_path(path: PathData, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Interpolate an exact path, on whose segments the coefficients are linear in lam and in the radius."""
    is_constrained = grid[0].lam[0] is None
    if is_constrained:
        knots = path.radius
        targets = [point.radius[0] or 0.0 for point in grid]
    else:  # negated, so that the knots increase
        knots = -path.lam
        targets = [-(point.lam[0] or 0.0) for point in grid]
    coefs = iter(path.iter_coefs())
    upper_coef = lower_coef = next(coefs)
    candidates = {}
    i = 0
    for target in sorted(targets):
        while knots[i] < target and i + 1 < len(knots):
            upper_coef = lower_coef
            lower_coef = next(coefs)
            i += 1
        fraction = max((knots[i] - target) / (knots[i] - knots[i - 1]), 0.0) if i else 0.0
        lam = path.lam[i] + fraction * (path.lam[i - 1] - path.lam[i]) if is_constrained else -target
        if lam:  # at lam = 0, a direct solve may select a minimizer other than the limit of the path
            coef = lower_coef + fraction * (upper_coef - lower_coef)
            candidates[target] = Candidate(coef, [lam], is_converged=True)
    return [candidates.get(target) for target in targets]


class _WarmStartSequence:
    """Starts each solve from the previous one or, on a new line of the grid, from the previous line's first.

    The points of a line differ only in the last term.
    """

    def __init__(self, problem: Problem, solver: str) -> None:
        self._problem = problem
        self._solver = solver
        self._line_start: Solution | None = None
        self._previous: Solution | None = None

    def solve_point(self, point: Hyperparameters) -> Solution:
        start = self._line_start
        is_same_line = start is not None and all(
            a[:-1] == b[:-1] for a, b in zip(point, start.hyperparameters)
        )
        neighbor = self._previous if is_same_line else start
        self._previous = solve_grid_point(self._problem, point, neighbor, self._solver)
        if not is_same_line:
            self._line_start = self._previous
        return self._previous
