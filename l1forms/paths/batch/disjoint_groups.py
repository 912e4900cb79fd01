"""The corrector for disjoint groups, L1 and squared terms and bounds on the coefficients themselves.

In the notation of `working_set.kernels`, let e be X'r - 2 q b - c b_g / ||b_g|| minus its projection on the
subdifferential of the L1 terms and the bounds. The KKT conditions are e_g = 0 if b_g != 0, and ||e_g|| <= c_g
otherwise. Every minimizer has the same r, which determines the direction of each b_g. So the minimizer is
unique if each inequality is strict, and the vectors X_g b_g of the support are independent.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.factorization import factorize_cholesky
from l1forms.linalg.operator import scatter_values
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, MAX_GRADIENT_ALLOWANCE
from l1forms.solvers.working_set import kernels
from l1forms.solvers.working_set import solver as working_set
from l1forms.solvers.working_set.bounds import build_bounds
from l1forms.solvers.working_set.dual_newton import DualNewtonSolver
from l1forms.solvers.working_set.kernels import GRAM, GROUP, SQUARED
from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem, combine_term_weights
from l1forms.utils.typing import Array

MIN_DUAL_ASPECT_RATIO = 1.2  # columns per row, for the dual Newton method
MIN_DUAL_SUPPORT = 0.5  # as a fraction of n; on a smaller support, coordinate descent is faster
MAX_CHEAP_DUAL_ROWS = 300  # up to here, it is used for any support
MAX_DUAL_ENTRIES = 50_000_000  # of its dense copy of X
MAX_ROUNDS = 5  # of solves on a growing set of blocks
SCREENING_MARGIN = 0.02  # a block is in the working set if its predicted dual is this close to the limit
WORKING_SET_MARGIN = 0.1  # the same for coordinate descent, whose set can then serve several points
DESCENT_TOLERANCE = 0.5  # of the last epoch's steps, in allowances
MIN_DUAL_SLACK = 100.0  # in allowances, for a block that is zero at every minimizer
MIN_RELATIVE_PIVOT = 1e-3  # of the Cholesky factor, for vectors X_g b_g that are clearly independent


class _Evaluation(NamedTuple):
    """Coefficients and X'r in block order, and the whitened residuals r."""

    coef: Array
    correlations: Array
    residuals: Array


class _Conditions(NamedTuple):
    """The results of `kernels.check_optimality`."""

    violating_mask: Array
    free_mask: Array
    is_strict: bool


class DisjointGroupCorrector:
    """The state is an `_Evaluation`, followed by the norm of each block. Only the dual method reads its r."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._quadratic = problem.quadratic
        p = problem.design.p
        self._order, self._starts, self._term_weights = working_set.build_column_blocks(problem.penalties, p)
        self._block_sizes = np.diff(self._starts)
        self._column_norms = problem.design.column_norms[self._order]
        design_bounds = None if problem.constraints is None else build_bounds(problem.constraints)
        self._bounds = np.repeat([[-np.inf], [np.inf]], p, axis=1)
        if design_bounds is not None:
            self._bounds = design_bounds.take(self._order, axis=1)
        self._subproblem = WorkingSetSubproblem(self._quadratic, None, design_bounds)
        self._working_mask = np.zeros(len(self._block_sizes), bool)  # the blocks of `_subproblem`
        self._positions = np.zeros(0, np.intp)  # of their columns, in block order
        self._latest = self._evaluate_coef(np.zeros(p))
        self._initial_correlations = self._initial_state = self._latest.correlations

    @cached_property
    def _dual_solver(self) -> DualNewtonSolver | None:
        design = self._problem.design
        is_wide = design.p >= MIN_DUAL_ASPECT_RATIO * design.n
        if not is_wide or design.n * design.p > MAX_DUAL_ENTRIES or not self._term_weights[:, GROUP].any():
            return None
        if self._bounds[np.isfinite(self._bounds)].any() or not self._quadratic.can_factorize(design.n):
            return None
        return DualNewtonSolver(self._quadratic, self._order, self._starts, self._bounds)

    def build_state(self, candidate: Candidate) -> Array:
        if not np.array_equal(candidate.coef[self._order], self._latest.coef):
            self._latest = self._evaluate_coef(candidate.coef)
        return np.concatenate([*self._latest, np.sqrt(self._sum_by_block(self._latest.coef**2))])

    def solve_point(self, point: Hyperparameters, state: Array | None) -> Candidate:
        lam = np.array(point.lam, float)
        weights = combine_term_weights(lam, self._term_weights)
        p = len(self._order)
        if state is None:
            return self._solve_from_start(point, weights, None)
        start = _Evaluation(state[:p], state[p : 2 * p], state[2 * p : -len(self._block_sizes)])
        norms = state[-len(self._block_sizes) :]
        is_kept = (self._sum_by_block(start.coef * self._latest.coef) > 0) & (norms > 0)
        if (is_unique := self._solve_dual(weights, start, norms * is_kept)) is not None:
            return self._build_candidate(lam, is_converged=is_unique)
        coef = (start.coef * (is_kept.repeat(self._block_sizes) & (self._latest.coef != 0))).clip(
            *self._bounds
        )
        if (is_unique := self._run_descent(lam, weights, coef, start)) is not None:
            return self._build_candidate(lam, is_converged=is_unique)
        return self._solve_from_start(point, weights, self._build_candidate(lam, is_converged=False))

    def _solve_from_start(self, point: Hyperparameters, weights: Array, start: Candidate | None) -> Candidate:
        candidate = working_set.solve(self._problem, point, start)
        self._latest = self._evaluate_coef(candidate.coef)
        conditions = self._check_conditions(self._latest.coef, self._latest.correlations, weights)
        is_optimal = candidate.is_converged and not conditions.violating_mask.any()
        is_converged = is_optimal and self._is_unique(conditions, weights)
        return self._build_candidate(np.array(point.lam, float), is_converged=is_converged)

    def _build_candidate(self, lam: Array, *, is_converged: bool) -> Candidate:
        coef = scatter_values(self._latest.coef + 0.0, self._order, len(self._order))
        return Candidate(coef, lam.tolist(), is_converged=is_converged)

    def _run_descent(self, lam: Array, weights: Array, coef: Array, start: _Evaluation) -> bool | None:
        """Set `_latest` by coordinate descent from `coef`, and return whether it is accurate and unique.

        The working set has the support, and the blocks whose correlations at `start` violate their
        condition. Return None if it does not suffice after `MAX_ROUNDS` extensions.
        """
        subproblem = self._subproblem
        tolerance = DESCENT_TOLERANCE * self._compute_allowance(coef)
        predicted = start.correlations
        needed_mask = self._working_mask
        if not needed_mask.all():
            needed_mask = self._find_candidate_blocks(coef, predicted, weights)
        for round_index in range(MAX_ROUNDS):
            if (needed_mask > self._working_mask).any() or not len(self._positions):
                candidate_mask = self._find_candidate_blocks(
                    coef, (1 + WORKING_SET_MARGIN) * predicted, weights
                )
                self._set_working_set(needed_mask | candidate_mask)
            subproblem.coef = coef[self._positions]
            has_full_gram = subproblem.loss.layout == GRAM and len(self._positions) == len(coef)
            if has_full_gram:  # the correlations are linear in b, so they have been extrapolated with it
                subproblem.state = start.correlations.copy()
                kernels.update_state(subproblem.loss, subproblem.state, coef - start.coef)
            else:
                subproblem.state = self._initial_state - subproblem.compute_state_change(subproblem.coef)
            subproblem.is_ill_conditioned = False
            subproblem.minimize_objective([], lam, lam, tolerance)
            if has_full_gram and self._dual_solver is None:
                correlations = self._initial_state.copy()
                kernels.update_state(subproblem.loss, correlations, subproblem.coef)
                self._latest = _Evaluation(subproblem.coef, correlations, self._latest.residuals)
            else:
                self._latest = self._evaluate_coef(
                    scatter_values(subproblem.coef, subproblem.columns, len(coef))
                )
            coef, predicted, _ = start = self._latest
            conditions = self._check_conditions(coef, predicted, weights)
            if not conditions.violating_mask.any():
                return not subproblem.is_ill_conditioned and self._is_unique(conditions, weights)
            is_retried = has_full_gram and round_index == 0  # without the rounding error of the extrapolation
            if not (is_retried or (conditions.violating_mask > self._working_mask).any()):
                break
            needed_mask = self._working_mask | conditions.violating_mask
        return None

    def _find_candidate_blocks(self, coef: Array, correlations: Array, weights: Array) -> Array:
        """Return the mask of the nonzero blocks, and of those that `correlations` would make nonzero."""
        violating_mask = self._check_conditions(np.zeros(len(coef)), correlations, weights).violating_mask
        return violating_mask | np.logical_or.reduceat(coef != 0, self._starts[:-1])

    def _set_working_set(self, block_mask: Array) -> None:
        """Give `_subproblem` these blocks at b = 0. With a known Gram matrix, zero blocks cost nothing."""
        self._working_mask = block_mask | (self._quadratic.cached_gram is not None)
        self._working_mask[0] |= not block_mask.any()
        self._positions = positions = self._working_mask.repeat(self._block_sizes).nonzero()[0]
        self._subproblem.set_columns(
            self._order[positions],
            np.append(0, self._block_sizes[self._working_mask].cumsum()),
            self._term_weights.take(positions, axis=2),
            np.zeros(len(self._order)),
            self._initial_correlations[positions],
            is_temporary=False,
        )
        self._initial_state = self._subproblem.state

    def _evaluate_coef(self, design_coef: Array) -> _Evaluation:
        quadratic = self._quadratic
        correlations = -quadratic.compute_gradient(design_coef)[self._order]
        residuals = quadratic.design.sqrt_weights * (quadratic.y - quadratic.compute_fitted(design_coef))
        return _Evaluation(design_coef[self._order], correlations, residuals)

    def _sum_by_block(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts[:-1])

    def _compute_allowance(self, coef: Array) -> float:
        """Return the certificate's allowance for x_j'r / ||x_j||."""
        y_norm = self._quadratic.y_norm
        allowance = CERTIFIED_TOLERANCE.data * (y_norm + self._column_norms @ np.abs(coef))
        return float(min(allowance, MAX_GRADIENT_ALLOWANCE * y_norm))

    def _check_conditions(self, coef: Array, correlations: Array, weights: Array) -> _Conditions:
        allowances = self._compute_allowance(coef) * self._column_norms
        masks = np.empty(len(self._block_sizes), bool), np.empty(len(coef), bool)
        is_strict = kernels.check_optimality(
            coef, correlations, weights, self._bounds, self._starts, allowances, MIN_DUAL_SLACK, *masks
        )
        return _Conditions(*masks, is_strict)

    def _solve_dual(self, weights: Array, start: _Evaluation, norms: Array) -> bool | None:
        """Set `_latest` to a minimizer by the dual Newton method, and return the result of `_is_unique`.

        Return None if the method is slower than coordinate descent, or does not converge.
        """
        block_mask = norms > 0
        n = self._problem.design.n
        if n > MAX_CHEAP_DUAL_ROWS and self._block_sizes @ block_mask < MIN_DUAL_SUPPORT * n:
            return None
        solver = self._dual_solver
        if solver is None or not solver.can_solve(weights):
            return None
        predicted = (1 + SCREENING_MARGIN) * start.correlations
        block_mask |= self._check_conditions(np.zeros(len(predicted)), predicted, weights).violating_mask
        residuals = start.residuals
        for _ in range(MAX_ROUNDS):
            solution = (
                solver.solve_blocks(weights, block_mask, residuals, norms) if block_mask.any() else None
            )
            if solution is None:
                break
            residuals = solution.residuals
            correlations = solver.columns @ residuals
            conditions = self._check_conditions(solution.coef, correlations, weights)
            if not conditions.violating_mask.any():
                self._latest = _Evaluation(solution.coef, correlations, residuals)
                return self._is_unique(conditions, weights, solution.block_fits)
            if block_mask[conditions.violating_mask].all():
                break
            block_mask |= conditions.violating_mask
        return None

    def _is_unique(self, conditions: _Conditions, weights: Array, block_fits: Array | None = None) -> bool:
        """Return whether the minimizer `_latest` is provably the only one, or ties do not matter."""
        if not self._problem.breaks_ties or self._problem.design.has_full_column_rank:
            return True
        free_mask = conditions.free_mask & (weights[SQUARED] == 0)
        if not (conditions.is_strict and free_mask.any()):
            return conditions.is_strict
        if block_fits is None:
            return self._are_fits_independent(free_mask.nonzero()[0], weights[GROUP] > 0)
        return factorize_cholesky(block_fits @ block_fits.T, min_pivot=MIN_RELATIVE_PIVOT) is not None

    def _are_fits_independent(self, positions: Array, group_mask: Array) -> bool:
        """Return whether the vectors X_g b_g and the ungrouped columns, at `positions`, are independent."""
        design = self._problem.design
        labels = np.where(group_mask, self._starts[:-1].repeat(self._block_sizes), np.arange(design.p))
        starts = np.flatnonzero(np.diff(labels[positions], prepend=-1))
        if len(starts) > design.n or not self._quadratic.can_factorize(len(starts)):
            return False
        values = np.where(group_mask, self._latest.coef, 1.0)[positions]
        combinations = sp.csr_array(
            (values, self._order[positions], np.append(starts, len(positions))), (len(starts), design.p)
        )
        gram = design.compute_gram((combinations @ design.matrix.T).T)
        scales = np.sqrt(np.add.reduceat((values * self._column_norms[positions]) ** 2, starts))
        return factorize_cholesky(gram, overwrite=True, min_pivot=MIN_RELATIVE_PIVOT * scales) is not None
