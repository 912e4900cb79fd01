"""Feasible duals u of the active rows with gradient + D'u = 0, or else the rows that must be released.

For independent rows u is unique, and one solve decides. For dependent rows this is a bounded least-squares
problem, solved by an active-set method on the duals and, for groups, by accelerated projected gradient.
"""

from functools import cached_property

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.operators.sparse import MAX_DENSE_COLUMNS, SparseOperator
from l1forms.linalg.stacked import StackedOperator
from l1forms.optimality.certificate import (
    compute_spline_duals,
    compute_spline_violations,
    measure_dual_residual,
)
from l1forms.optimality.face import Face
from l1forms.problem.problem import Iterate
from l1forms.problem.tolerances import Tolerance
from l1forms.utils.typing import Array

# For each pass of iterative refinement, the multiple of the allowance that proves a dual infeasible.
VIOLATION_MARGINS = (1e6, 1e6, 1.0)

BLOCK_PIVOTING_ROUNDS = 12  # later rounds change one row at a time, and cannot cycle
MAX_GROUP_ROUNDS = 60
BASE_ROUNDS = 100
ROUNDS_PER_ROW = 4
MAX_COUNTED_ROWS = 500  # in the limit on rounds
LIMIT_TOLERANCE = 1e-12  # relative, of a dual that is at its limit
NEAR_LIMIT_TOLERANCE = 1e-4  # the same, for the duals of an interior-point method at a degenerate optimum
STEP_TIE_TOLERANCE = 1e-9  # relative, between the step lengths of duals that reach their limits together
MIN_DIRECTION = 0.5  # in allowances, of a row's component in the descent direction
DIRECTION_TOLERANCE = 1e-9  # of that component, relative to the largest

MAX_GRADIENT_STEPS = 50_000
OPTIMALITY_CHECK_INTERVAL = 20
PROGRESS_CHECK_INTERVAL = 1000
MAX_RESIDUAL_RATIO = 0.3  # between two progress checks
MIN_SQUARED_CURVATURE = 1e-300


class DualRecovery:
    """The search for duals at an `iterate` that is stationary on `face`. It updates `iterate.duals`."""

    def __init__(self, face: Face, iterate: Iterate, tolerance: Tolerance) -> None:
        problem = face.problem
        self.descent_direction: Array | None = None  # set when dependent rows must be released
        self._problem = problem
        self._face = face
        self._iterate = iterate
        self._tolerance = tolerance
        self._scaled_subgradients = iterate.compute_scaled_subgradients()[: len(problem.penalties)]
        self._gradient = problem.add_face_adjoints(
            face.loss_gradient, self._scaled_subgradients, iterate.active_masks
        )
        self._spline_block = problem.find_spline_face(iterate.active_masks)

    def recover_duals(self) -> list[Array] | None:
        """Return None if the duals are now optimal, or as good as rounding allows.

        Otherwise return, for each block, the direction in which each active row should leave zero, and 0 for
        a row that stays active.
        """
        iterate = self._iterate
        stacked_operator = self._face.stacked_operator
        duals = self._project_duals(iterate.duals)
        iterate.duals = duals
        if self._spline_block:  # its duals are determined by the others
            index, spline_face = self._spline_block
            residual = self._problem.add_face_adjoints(self._gradient, duals, iterate.active_masks)
            duals[index] = compute_spline_duals(iterate, index, spline_face, residual)
            iterate.duals = self._project_duals(duals)
        if any(u.any() for u in duals) and self.is_optimal(iterate.duals):
            return None
        for pass_index, margin in enumerate(VIOLATION_MARGINS):
            steps, _ = self._compute_steps(stacked_operator, duals, split_residual=pass_index > 0)
            duals = [u + step for u, step in zip(duals, steps)]
            iterate.duals = self._project_duals(duals)
            if self.is_optimal(iterate.duals):
                return None
            violations = self._find_violations(duals, margin)
            if violations is not None:
                return (
                    violations
                    if stacked_operator.has_independent_rows
                    else self._solve_bounded_least_squares()
                )
        return None

    def is_optimal(self, duals: list[Array]) -> bool:
        """Return whether the feasible `duals` cancel the gradient to within the tolerance."""
        error_bounds = self._face.error_bounds
        return (
            measure_dual_residual(
                self._problem, self._iterate, self._gradient, duals, error_bounds, self._tolerance
            )
            <= 1
        )

    def _compute_steps(
        self, stacked_operator: StackedOperator, duals: list[Array], split_residual: bool = True
    ) -> tuple[list[Array], Array]:
        """Return the change in the duals of these rows that minimizes the residual, and the remaining
        residual.

        The latter is in units of the allowance. Without `split_residual` it is assumed to be zero.
        """
        problem = self._problem
        masks = stacked_operator.active_masks
        spline_block = problem.find_spline_face(masks)
        if spline_block:
            totals = [u + scaled for u, scaled in zip(duals, self._scaled_subgradients)]
            totals += duals[len(totals) :]
            residual = -problem.add_face_adjoints(self._face.loss_gradient, totals, masks)
        else:
            residual = self._compute_residual(duals)
        remainder = np.zeros(0)
        if split_residual:
            basis = stacked_operator.basis
            allowance = self._compute_allowance(duals)
            remainder = basis.matvec(basis.factorize_gram(allowance).solve(basis.rmatvec(residual)))
            residual = residual - allowance * remainder
        steps = stacked_operator.solve_duals(residual)
        if spline_block:
            index, spline_face = spline_block
            interpolant = spline_face.solve_duals(
                spline_face.rmatvec(totals[index]), totals[index][spline_face.knots]
            )
            steps[index] = steps[index] + (interpolant - duals[index]) * masks[index]
        return steps, remainder

    def _project_duals(self, duals: list[Array]) -> list[Array]:
        iterate = self._iterate
        return [
            block.project_duals(u, lam, subgradient)
            for block, u, lam, subgradient in zip(
                self._problem.row_blocks, duals, iterate.lam, iterate.subgradients
            )
        ]

    @cached_property
    def _full_gradient(self) -> Array:
        """The gradient of Q + sum lam P, including the component that a spline face omits."""
        if self._spline_block is None:
            return self._gradient
        return self._problem.add_adjoints(self._scaled_subgradients, self._face.loss_gradient)

    def _compute_residual(self, duals: list[Array]) -> Array:
        return -self._problem.add_adjoints(duals, self._full_gradient)

    def _compute_allowance(self, duals: list[Array]) -> Array:
        return replace_zeros(self._face.error_bounds.compute_normal_tolerance(self._tolerance, duals))

    def _find_violations(self, duals: list[Array], margin: float) -> list[Array] | None:
        """Return `duals` on the rows where they are infeasible by `margin` allowances, or None."""
        problem = self._problem
        iterate = self._iterate
        allowance = margin * self._compute_allowance(duals)
        violations = []
        for index, (block, u, lam) in enumerate(zip(problem.row_blocks, duals, iterate.lam)):
            D = block.operator
            excess = u - iterate.duals[index]
            select_peaks = lam > 0
            if self._spline_block and index == self._spline_block[0]:
                excess = compute_spline_violations(
                    problem, iterate, self._spline_block, u, self._face.error_bounds, self._tolerance
                )
                select_peaks = True
            is_column_affected = D.abs_rmatvec(np.abs(excess)) > allowance / 2
            is_significant = block.compute_group_norms(D.abs_matvec(is_column_affected.astype(float))) > 0
            excess_norms = block.compute_group_norms(excess) * is_significant
            if select_peaks and not block.is_curved:
                row_mask = D.select_violated_rows(np.sign(u) * excess_norms, iterate.active_masks[index])
                violations.append(u * row_mask)
            else:
                violations.append(u * (excess_norms > 0))
        return violations if any(u.any() for u in violations) else None

    def _solve_bounded_least_squares(self) -> list[Array] | None:
        """Minimize the residual over feasible duals of dependent rows. Return as `recover_duals` does.

        Duals are fixed at their limits and freed in turn. The final residual is the steepest descent
        direction.
        """
        if self.project_sequentially():
            return None
        problem = self._problem
        iterate = self._iterate
        active_masks = iterate.active_masks
        at_limit = [np.zeros(len(mask), bool) for mask in active_masks]
        max_rounds = BASE_ROUNDS + ROUNDS_PER_ROW * min(
            sum(map(np.count_nonzero, active_masks)), MAX_COUNTED_ROWS
        )
        if any(block.is_curved and mask.any() for block, mask in zip(problem.row_blocks, active_masks)):
            if self._run_projected_gradient():
                return None
            max_rounds = MAX_GROUP_ROUNDS
            for index, penalty in enumerate(problem.penalties):
                dual_norms = penalty.compute_group_norms(iterate.duals[index])
                at_limit[index] = active_masks[index] & (
                    dual_norms >= (1 - LIMIT_TOLERANCE) * iterate.lam[index]
                )
        else:
            self._fix_duals_near_limits(at_limit)
        for round_index in range(max_rounds):
            block_pivoting = round_index < BLOCK_PIVOTING_ROUNDS
            free_rows = problem.stack_active_rows(
                [mask & ~fixed for mask, fixed in zip(active_masks, at_limit)]
            )
            steps, remainder = self._compute_steps(free_rows, iterate.duals)
            max_steps = [
                block.compute_max_step(u, step, lam, subgradient)
                for block, u, step, lam, subgradient in zip(
                    problem.row_blocks, iterate.duals, steps, iterate.lam, iterate.subgradients
                )
            ]
            step_length = 1.0 if block_pivoting else min(lengths.min(initial=1) for lengths in max_steps)
            iterate.duals = self._project_duals(
                [u + step_length * step for u, step in zip(iterate.duals, steps)]
            )
            if self.is_optimal(iterate.duals):
                return None
            blocking = [
                (lengths < 1) & (lengths <= step_length * (1 + STEP_TIE_TOLERANCE)) for lengths in max_steps
            ]
            if any(mask.any() for mask in blocking):
                at_limit = [fixed | mask for fixed, mask in zip(at_limit, blocking)]
                continue
            directions, inward_rates = self._measure_directions(free_rows, remainder, at_limit)
            max_rate = max(rates.max(initial=0) for rates in inward_rates)
            if max_rate <= 0:
                self.descent_direction = remainder
                return directions if any(direction.any() for direction in directions) else None
            at_limit = [
                fixed & ~(rates > 0 if block_pivoting else rates == max_rate)
                for fixed, rates in zip(at_limit, inward_rates)
            ]
        raise SolveError("No feasible duals were found for the active rows.")

    def _fix_duals_near_limits(self, at_limit: list[Array]) -> None:
        """Move the duals of a large unstructured D that are near their limits onto them, and mark `at_limit`.

        Each round factorizes such a D again, and would find only a few of these rows. Where the guess is
        wrong, a later round frees the dual.
        """
        iterate = self._iterate
        for index, penalty in enumerate(self._problem.penalties):
            D = penalty.operator
            lam = iterate.lam[index]
            if isinstance(D, SparseOperator) and D.shape[1] > MAX_DENSE_COLUMNS and 0 < lam < np.inf:
                u = iterate.duals[index]
                is_near_limit = np.abs(u) >= (1 - NEAR_LIMIT_TOLERANCE) * lam
                at_limit[index] = is_near_limit & iterate.active_masks[index] & ~penalty.get_unbounded_mask()
                iterate.duals[index] = np.where(at_limit[index], lam * np.sign(u), u)

    def _measure_directions(
        self, free_rows: StackedOperator, remainder: Array, at_limit: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """Return D `remainder` on the rows whose duals are at a limit, and its component into the
        feasible set.
        """
        iterate = self._iterate
        threshold = MIN_DIRECTION + DIRECTION_TOLERANCE * np.abs(remainder).max()
        operators = self._problem.get_face_operators(free_rows.active_masks)
        directions = []
        inward_rates = []
        for index, (block, D) in enumerate(zip(self._problem.row_blocks, operators)):
            row_scales = replace_zeros(block.compute_group_norms(D.abs_matvec(np.ones(len(remainder)))))
            direction = D.matvec(remainder) / row_scales
            direction = direction * (at_limit[index] & (block.compute_group_norms(direction) > threshold))
            outward_normal = block.compute_outward_normal(iterate.duals[index], iterate.subgradients[index])
            directions.append(direction)
            inward_rates.append(-block.compute_group_products(outward_normal, direction))
        return directions, inward_rates

    def project_sequentially(self) -> bool:
        """Let each block cancel what it can, groups last, and return whether the duals are then optimal.

        This needs rows that each select one coefficient. For bounds and L1 terms within groups it is exact.
        """
        blocks = self._problem.row_blocks
        if not all(isinstance(block.operator, SelectionOperator) for block in blocks):
            return False
        active_masks = self._iterate.active_masks
        duals = [np.zeros(len(mask)) for mask in active_masks]
        for index in sorted(range(len(blocks)), key=lambda index: blocks[index].is_curved):
            null_space = blocks[index].operator.compute_null_space(active_masks[index])
            duals[index] = null_space.solve_duals(self._compute_residual(duals))
            duals = self._project_duals(duals)
        if not self.is_optimal(duals):
            return False
        self._iterate.duals = duals
        return True

    def _run_projected_gradient(self) -> bool:
        """Minimize the residual with momentum and restarts. A group's dual can rotate at its limit."""
        problem = self._problem
        iterate = self._iterate
        weights = 1 / self._compute_allowance(iterate.duals)
        column_sums = weights * problem.sum_abs_adjoints(
            [mask.astype(float) for mask in iterate.active_masks]
        )
        step_sizes = []
        for block, mask in zip(problem.row_blocks, iterate.active_masks):
            row_sums = block.operator.abs_matvec(column_sums)
            step_sizes.append(
                mask / np.sqrt(block.compute_group_products(row_sums, row_sums) + MIN_SQUARED_CURVATURE)
            )
        extrapolated = iterate.duals
        steps_since_restart = 0
        residual_norm = np.inf
        for step_count in range(1, MAX_GRADIENT_STEPS):
            previous = iterate.duals
            residual = weights * self._compute_residual(extrapolated)
            duals = self._project_duals(
                [
                    u + step_size * block.operator.matvec(residual)
                    for block, u, step_size in zip(problem.row_blocks, extrapolated, step_sizes)
                ]
            )
            has_overshot = (
                sum((start - u) @ (u - old) for start, u, old in zip(extrapolated, duals, previous)) > 0
            )
            steps_since_restart = 0 if has_overshot else steps_since_restart + 1
            momentum = steps_since_restart / (steps_since_restart + 3)
            extrapolated = [u + momentum * (u - old) for u, old in zip(duals, previous)]
            is_stalled = all(map(np.array_equal, duals, previous))
            iterate.duals = duals
            if (is_stalled or step_count % OPTIMALITY_CHECK_INTERVAL == 0) and self.is_optimal(duals):
                return True
            if step_count % PROGRESS_CHECK_INTERVAL == 0:
                previous_norm = residual_norm
                residual_norm = np.sqrt(weights @ self._compute_residual(duals) ** 2)
                is_stalled = not residual_norm < MAX_RESIDUAL_RATIO * previous_norm
            if is_stalled:
                break
        return False
