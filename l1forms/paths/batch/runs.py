"""A grid for L1 terms on a chain and on the coefficients, and sign constraints, by an active-set method.

A run is a maximal interval of equal coefficients, or one coefficient if there is no chain. On a face, the
objective is quadratic in the values of the nonzero runs, of which there are at most n. A Newton step stops
where two runs meet, or one reaches 0. At the minimum on a face, the directional derivative is a sum over the
level sets of the direction. So b is optimal unless the indicator of an interval within a run, or its
negative, is a descent direction. One scan finds the steepest, which becomes a run. The minimizer is unique if
the sums of columns over the nonzero runs are independent, and every other interval has a positive derivative.

A step costs O(n p), where a pivot of `pivoting` costs O(p²). Fused coefficients are exactly equal, so the
columns of X may have any scales.
"""

from collections.abc import Sequence

import numpy as np

from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.paths.batch.pivoting import MAX_RESTARTS, MIN_DUAL_SLACK, MIN_PIVOT, order_points
from l1forms.paths.batch.secant_search import SecantSearch, estimate_lam_max
from l1forms.paths.compression import compress_problem
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, MAX_GRADIENT_ALLOWANCE
from l1forms.solvers.working_set.bounds import find_sign_bounds
from l1forms.utils.typing import Array

MIN_ROW_COUNT = 65  # of all D; with fewer, a grid takes less time than loading numba
MAX_ENTRIES = 20_000_000  # of X, or of its sufficient statistics
MAX_ENTRIES_FOR_FEW_POINTS = 60_000  # for more, a solver is faster than the steps from b = 0
MAX_LASSO_ENTRIES = 2_000_000  # without a chain; for more, the methods that screen columns are faster
MAX_LASSO_ASPECT_RATIO = 50  # the same limit, in columns per row
MIN_POINT_COUNT = 8
MAX_STEPS_PER_RUN = 100  # at one point, for each column of the factor; more steps indicate cycling
MAX_ENTRIES_PER_CALL = 500_000_000  # times the steps; Ctrl-C cannot interrupt the compiled loop


def can_solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> bool:
    """Return whether `solve_grid` applies, and is expected to be faster than a solve at each point."""
    design = problem.design
    if isinstance(problem.quadratic, SignalModel):
        return False
    has_many_points = len(grid) >= MIN_POINT_COUNT
    if None in grid[0].lam and not (has_many_points and len(problem.penalties) == 1):
        return False
    if not all(isinstance(penalty, L1Penalty) for penalty in problem.penalties):
        return False
    operators = [penalty.operator for penalty in problem.penalties]
    if not all(isinstance(D, SelectionOperator) or _joins_adjacent_columns(D) for D in operators):
        return False
    if sum(D.shape[0] for D in operators) < MIN_ROW_COUNT:
        return False
    if problem.constraints is not None and find_sign_bounds(problem.constraints) is None:
        return False
    entry_count = min(design.n, design.p) * design.p
    if any(isinstance(D, GraphOperator) for D in operators):
        return entry_count <= (MAX_ENTRIES if has_many_points else MAX_ENTRIES_FOR_FEW_POINTS)
    return (
        has_many_points
        and not design.is_sparse
        and entry_count <= min(MAX_LASSO_ENTRIES, MAX_LASSO_ASPECT_RATIO * design.n**2)
    )


def _joins_adjacent_columns(D: Operator) -> bool:
    """Return whether `D` is a graph whose edges join adjacent coefficients, or one and the ground node."""
    if not isinstance(D, GraphOperator):
        return False
    return bool(((np.abs(D.heads - D.tails) == 1) | (np.maximum(D.heads, D.tails) == D.shape[1])).all())


def solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Return a minimizer at each point of `grid`, or None. It `is_converged` unless there may be a tie."""
    problem = compress_problem(problem) or problem
    candidates: list[Candidate | None] = [None] * len(grid)
    if problem.design.matrix.size > MAX_ENTRIES:
        return candidates
    if None in grid[0].lam:
        return _solve_radii(problem, [point.radius[0] or 0.0 for point in grid])
    solver = _RunSolver(problem)
    lams = np.array([point.lam for point in grid], float)
    failure_count = 0
    for index in order_points(lams, list(range(len(grid)))).tolist():
        if not 0 < lams[index].max() < np.inf:
            continue
        if not solver.solve_point(lams[index]):  # a chain's lam of 0 can split the runs into too many
            solver = _RunSolver(problem)
            if not solver.solve_point(lams[index]):
                if (failure_count := failure_count + 1) > MAX_RESTARTS:
                    break
                continue
        candidates[index] = solver.build_candidate()
    return candidates


def _solve_radii(problem: Problem, radii: Sequence[float]) -> list[Candidate | None]:
    """Return a minimizer at each of the positive `radii` of the only term, up to one without a multiplier."""
    (penalty,) = problem.penalties
    solver = _RunSolver(problem)

    def compute_norm(lam: float) -> float:
        is_solved = solver.solve_point(np.array([lam]))
        return penalty.compute_value(penalty.operator.matvec(solver.state.coef)) if is_solved else np.nan

    search = SecantSearch(compute_norm, estimate_lam_max(problem))
    candidates: list[Candidate | None] = [None] * len(radii)
    for index in np.argsort(radii).tolist():
        if radii[index] > 0:
            if search.find_lam(radii[index]) is None:
                break
            candidates[index] = solver.build_candidate()
    return candidates


class _RunSolver:
    """Starts at b = 0, and solves each point from the previous one."""

    def __init__(self, problem: Problem) -> None:
        from l1forms.paths.batch import run_kernels

        design = problem.design
        n, p = design.n, design.p
        self._kernels = run_kernels
        self._breaks_ties = problem.breaks_ties and not design.has_full_column_rank
        self._y_norm = problem.quadratic.y_norm
        self._coef_weights = np.zeros((len(problem.penalties), p))
        self._edge_weights = np.zeros((len(problem.penalties), p + 1))
        for index, D in enumerate(penalty.operator for penalty in problem.penalties):
            is_selecting = np.ones(D.shape[0], bool)
            if isinstance(D, GraphOperator):
                edges = np.maximum(D.heads, D.tails)
                is_selecting = edges == p  # the ground node
                np.add.at(self._edge_weights[index], edges, np.abs(D.weights) * ~is_selecting)
            self._coef_weights[index] = D.abs_rmatvec(is_selecting.astype(float))
        self._bound_weights = np.zeros((2, p))
        if problem.constraints is not None:
            self._bound_weights[find_sign_bounds(problem.constraints)] = np.inf
        norms = design.column_norms
        capacity = min(p, n + 4)  # a release adds up to two runs to a face, which may be singular
        self.state = run_kernels.RunState(
            columns=np.array(design.whiten_columns(design.matrix).T, order="C"),
            y=design.sqrt_weights * problem.quadratic.y,
            column_norms=np.where(norms > 0, norms, norms.min(where=norms > 0, initial=norms.max()) or 1.0),
            coef=np.zeros(p),
            signs=np.zeros(p, np.int64),
            jump_signs=np.ones(p + 1, np.int64),
            correlations=-problem.quadratic.compute_gradient(np.zeros(p)),
            run_sums=np.empty((p, n)),
            run_bounds=np.empty((2, capacity), np.int64),
            run_count=np.zeros(1, np.int64),
            factor=np.empty((capacity, capacity)),
        )

    def solve_point(self, lam: Array) -> bool:
        """Move `state` to the minimizer, and return whether it passes the KKT test."""
        state = self.state
        self._lam = lam
        weights = self._weights = self._kernels.Weights(
            lam @ self._coef_weights + self._bound_weights, lam @ self._edge_weights
        )
        state.signs[:] = np.sign(state.coef) if weights.coefs.any() else 1
        state.jump_signs[1:-1] = np.where(weights.edges[1:-1] > 0, np.sign(np.diff(state.coef)), 1)
        max_steps = MAX_STEPS_PER_RUN * len(state.factor)
        step_count = min(1 + MAX_ENTRIES_PER_CALL // state.columns.size, max_steps)
        for _ in range(max_steps // step_count):
            status = self._kernels.run_steps(
                state, weights, CERTIFIED_TOLERANCE.data, self._y_norm, step_count
            )
            if status != self._kernels.RUNNING:
                break
        is_accurate = self._compute_allowance() <= MAX_GRADIENT_ALLOWANCE * self._y_norm
        return status == self._kernels.OPTIMAL and is_accurate

    def build_candidate(self) -> Candidate:
        """Return the latest minimizer."""
        is_selected = not self._breaks_ties or self._is_unique()
        return Candidate(self.state.coef + 0.0, self._lam.tolist(), is_converged=is_selected)

    def _is_unique(self) -> bool:
        """Return whether the latest minimizer is provably the only one."""
        state = self.state
        margin = -MIN_DUAL_SLACK * self._compute_allowance()
        violations, _ = self._kernels.find_violations(state, self._weights, margin, True)
        bounds = state.run_bounds[:, : state.run_count[0]]
        squared_norms = np.add.reduceat(np.append(state.column_norms**2, 0.0), bounds.T.ravel())[::2]
        pivots = state.factor.diagonal()[: len(squared_norms)]
        return not violations.any() and bool((pivots**2 > MIN_PIVOT * squared_norms).all())

    def _compute_allowance(self) -> float:
        """Return the certificate's allowance for x_j'r / ||x_j||."""
        return float(
            CERTIFIED_TOLERANCE.data * (self._y_norm + self.state.column_norms @ np.abs(self.state.coef))
        )
