"""Newton steps on a working set of columns, for terms on the coefficients themselves.

The working set is outside the Newton loop, so only the test for violated KKT conditions reads all of X.

This only finds a start for the main loop, which certifies it or continues from it.
"""

from dataclasses import replace
from enum import Enum, auto

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operator import scatter_values
from l1forms.optimality.newton.column_subset import ColumnSubset, multiply_columns
from l1forms.optimality.newton.independence import verify_independence
from l1forms.optimality.newton.model_solver import MIN_TALL_RATIO, ModelSolver
from l1forms.optimality.newton.objective import Ray, SmoothObjective
from l1forms.optimality.newton.quadratic import (
    MAX_DRIFT,
    LocalModel,
    build_row_model,
    compute_curvatures,
    divide_or_zero,
)
from l1forms.optimality.newton.steps import TARGET_ERROR, NewtonSteps
from l1forms.optimality.newton.violations import measure_violations, project_gradient
from l1forms.problem.least_squares import GramBlock
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.working_set.bounds import build_bounds
from l1forms.solvers.working_set.kernels import GROUP, L1, SQUARED
from l1forms.solvers.working_set.newton import RadiusConstraint
from l1forms.solvers.working_set.solver import (
    CONTINUATION_RATIO,
    build_column_blocks,
    estimate_initial_lam,
)
from l1forms.utils.typing import Array

MAX_ROUNDS = 400  # with separated classes, a round may increase the margins by only 1
MAX_PRUNING_ROUNDS = 20  # afterwards no block leaves the working set
MAX_STEPS_PER_ROUND = 40
MAX_SLOW_STEPS = 6  # small steps that do not contract, after which the main loop continues
MAX_SLOW_SIZE = 1e-2
TALL_CONTINUATION_RATIO = 30.0  # the support of a tall X cannot saturate, so lam may decrease faster
MIN_SUPPORT_PER_VIOLATION = 10  # with fewer violating blocks, the working set is nearly complete
MAX_UNTESTED_SIZE = 0.1  # of a step on the last working set
MAX_ACCURATE_LAM_SIZE = 2.0  # of a step; the model of a larger one tends to overestimate a multiplier
LAM_OVERESTIMATE = 1.4
MIN_RAY_SCALE = 1.05  # the growth that the radii must allow
TALL_INITIAL_FACTOR = 6  # times sqrt(p), the columns of the first working set
WIDE_INITIAL_FACTOR = 2
SPARSE_ENTRIES_PER_ROW = 2.5  # a working set with fewer costs less than the loss's derivatives
MARGIN_DIVISOR = 6  # of the support or the violating blocks, which gives the number that are added besides
NEAR_MARGIN_DIVISOR = 4  # of that number, near the minimizer
MIN_MARGIN_BASE = 100
MAX_UNPRUNED_FRACTION = 0.05  # of a working set near the minimizer; fewer blocks are not worth removing
MAX_WORKING_FRACTION = 0.95  # of the blocks; a larger working set has all of them
RESIDUAL_MARGIN = 1.0  # times the largest violation on the support, by which another may still change
SCREENING_DEVIATIONS = 2.0  # by which a block's gradient may change more than is typical


class Goal(Enum):
    """How far a round solves its working set, before all the columns are tested."""

    ONE_STEP = auto()
    NEIGHBORHOOD = auto()  # until one more Hessian suffices
    MINIMIZER = auto()


class WorkingSetSearch:
    """The rounds of one solve. They advance `steps`."""

    def __init__(
        self,
        steps: NewtonSteps,
        structure: Problem,
        hyperparameters: Hyperparameters,
        start: Candidate | None,
    ) -> None:
        self.steps = steps
        self.objective = steps.objective
        self.point = steps.point
        design = self.objective.design
        self.order, self.starts, self.term_weights = build_column_blocks(structure.penalties, design.p)
        self.block_sizes = np.diff(self.starts)
        self.has_groups = len(self.block_sizes) < design.p  # if not, `order` is the identity
        self.column_norms = replace_zeros(design.column_norms)[self.order]
        self.bounds = None if structure.constraints is None else build_bounds(structure.constraints)
        self.constraints = [
            RadiusConstraint(index, radius, structure.penalties[index].degree)
            for index, radius in enumerate(hyperparameters.radius)
            if radius
        ]
        self.is_constrained = np.array([radius is not None for radius in hyperparameters.radius])
        self.lam = np.array([lam or 0.0 for lam in hyperparameters.lam])
        for index, radius, degree in self.constraints:
            gradient = project_gradient(self.point.gradient, self.point.coef, self.bounds)
            self.lam[index] = (start and start.lam[index]) or estimate_initial_lam(
                gradient[self.order], self.term_weights[index], radius, degree
            )
        is_tall = not design.is_sparse and design.n >= MIN_TALL_RATIO * design.p
        self.lam_ratio = TALL_CONTINUATION_RATIO if is_tall else CONTINUATION_RATIO
        self.min_lam = self.lam * self.is_constrained / (1.0 if start else self.lam_ratio)
        self.is_warm = start is not None
        self.working_mask = np.zeros(len(self.block_sizes), bool)
        self.slow_step_count = 0
        self.has_only_norms = not self.term_weights[:, SQUARED].any()
        self.model_solver: ModelSolver | None = None
        self.deviation_counts = SCREENING_DEVIATIONS + np.sqrt(self.block_sizes)
        self.support_residual = 0.0  # the largest scaled violation on the support
        self.tested_slopes = self.objective.get_derivatives(self.point)[0].copy()  # those at `point`
        self.gradient_errors = np.zeros(len(self.block_sizes))  # how far each block's may be out of date
        self.final_model: LocalModel | None = None  # on all the columns, at a minimizer on the working set

    def find_candidate(self) -> Candidate:
        """Run the rounds, and leave `steps` at their result, on all the columns."""
        steps = self.steps
        is_converged = False
        for round_index in range(MAX_ROUNDS):
            is_lam_decreasing = bool(self.min_lam.any()) and not self.is_warm
            violations = self._compute_violations()
            if self.gradient_errors.any() and self._update_gradient(violations + self.gradient_errors > 0):
                violations = self._compute_violations()
            error_bound = self.model_solver.error_bound if self.model_solver else 0.0
            violating_count = int(np.count_nonzero((violations > error_bound) & ~self.working_mask))
            is_complete = round_index > 0 and not violating_count
            is_converged = is_complete and steps.error <= TARGET_ERROR and not self.min_lam.any()
            if is_converged or self.slow_step_count > MAX_SLOW_STEPS:
                break
            self.final_model = None
            is_nearly_complete = MIN_SUPPORT_PER_VIOLATION * violating_count <= np.count_nonzero(
                violations == -np.inf
            )
            is_near = self.model_solver is not None and self.model_solver.is_near and not is_lam_decreasing
            if is_complete:
                self.min_lam[:] = 0.0
            if is_near or not is_complete:
                self._select_working_set(
                    violations, violating_count, round_index < MAX_PRUNING_ROUNDS, is_near
                )
            if is_near and is_nearly_complete:
                goal = Goal.MINIMIZER
            elif self.is_warm or is_nearly_complete or self.working_mask.all():
                goal = Goal.NEIGHBORHOOD
            else:
                goal = Goal.ONE_STEP
            if self.is_warm:
                self.min_lam /= self.lam_ratio
            self._run_steps(goal)
            self._evaluate_all_columns()
            is_at_min_lam = (self.lam == self.min_lam) & self.is_constrained
            self.min_lam = self.lam * is_at_min_lam / self.lam_ratio
            self.is_warm = False
        if is_converged:
            self._record_rank()
        else:
            self.final_model = None
            self._update_gradient(self.gradient_errors > 0)
        steps.switch_objective(self.objective, self.point)
        return Candidate(self.point.coef, self.lam.tolist(), is_converged=is_converged)

    def _record_rank(self) -> None:
        """Give the final model what the working set shows about the rank of its columns."""
        steps = self.steps
        assert steps.model and self.final_model and self.model_solver
        if not self.objective.loss.has_likelihood:  # the rank depends on which rows have curvature
            return
        quadratic = self.final_model.quadratic
        gram = steps.model.quadratic.cached_gram
        support_solver = self.model_solver.support_solver
        is_nonzero = steps.point.coef != 0
        if gram is not None and steps.drift <= 2 * MAX_DRIFT:
            quadratic.approximate_block = GramBlock(self.columns, gram)
            if support_solver:
                positions = support_solver.find_independent_columns(steps.model.quadratic)
                quadratic.independent_columns = None if positions is None else self.columns[positions]
        elif support_solver and quadratic.design.is_sparse:
            assert isinstance(steps.objective.design, ColumnSubset)
            is_large = not quadratic.can_factorize(int(np.count_nonzero(is_nonzero)))
            if is_large and verify_independence(steps.objective.design, is_nonzero):
                quadratic.independent_columns = self.columns[is_nonzero]

    def _compute_violations(self) -> Array:
        """Return each block's scaled violation at the lowest lam of this round, and -inf on the support."""
        lam = self.lam
        if self.constraints and MAX_ACCURATE_LAM_SIZE < self.steps.size < np.inf:
            lam = np.where(self.is_constrained, lam / LAM_OVERESTIMATE, lam)
        lam = np.where(self.min_lam > 0, self.min_lam, lam)
        coef = self.point.coef
        gradient = project_gradient(self.point.gradient, coef, self.bounds)
        if self.has_groups:
            gradient, coef = gradient[self.order], coef[self.order]
        violations = np.empty(len(self.block_sizes))
        self.support_residual = measure_violations(
            gradient, coef, self.column_norms, self.starts, lam, self.term_weights, violations
        )
        return violations

    def _select_working_set(
        self, violations: Array, violating_count: int, may_prune: bool, is_near: bool
    ) -> None:
        """Keep the support, and add the blocks that violate the most, with some that nearly do."""
        design = self.objective.design
        mask = violations == -np.inf
        kept_count = int(np.count_nonzero(mask))
        initial_count = 1 + int(self._count_initial_columns() * len(violations) / design.p)
        max_added = max(kept_count, initial_count)
        if self.has_only_norms:  # some minimizer has at most n non-zero blocks
            max_added = min(max_added, max(design.n - kept_count, 1 + design.n // 4))
        margin = 1 + min(max_added, max(kept_count, violating_count, MIN_MARGIN_BASE)) // MARGIN_DIVISOR
        if is_near:  # a block that is left out now and is needed later costs a second Hessian
            violating_count = int(np.count_nonzero(violations > -RESIDUAL_MARGIN * self.support_residual))
            margin = 1 + margin // NEAR_MARGIN_DIVISOR
        added_count = min(min(max_added, violating_count) + margin, len(violations) - kept_count)
        if not may_prune:
            mask |= self.working_mask
        if added_count:
            mask[np.argpartition(violations, -added_count)[-added_count:]] = True
        if np.count_nonzero(mask) > MAX_WORKING_FRACTION * len(mask):
            mask[:] = True
        if is_near and not (self.working_mask < (violations > 0)).any():
            is_barely_pruned = mask.sum() > (1 - MAX_UNPRUNED_FRACTION) * self.working_mask.sum()
            model = self.steps.model
            if is_barely_pruned or (model and self.steps.can_reuse_hessian and not model.hessian_error):
                return
        self._switch_working_set(mask)

    def _switch_working_set(self, mask: Array) -> None:
        self.working_mask = mask
        self._update_gradient(mask)
        positions = self._find_positions(mask)
        self.columns = self.order[positions]
        point = self.point
        steps = self.steps
        self.model_solver = None
        steps.switch_objective(self.objective, point)  # frees the previous columns
        steps.switch_objective(
            self._select_columns(self.columns),
            point._replace(coef=point.coef[self.columns], gradient=point.gradient[self.columns]),
        )
        steps.size = np.inf
        starts = (
            np.append(0, self.block_sizes[mask].cumsum())
            if self.has_groups
            else np.arange(len(positions) + 1)
        )
        term_weights = self.term_weights.take(positions, axis=2)
        bounds = None if self.bounds is None else self.bounds.take(self.columns, axis=1)
        self.model_solver = ModelSolver(steps, starts, term_weights, self.constraints, bounds)

    def _find_positions(self, block_mask: Array) -> Array:
        """Return the indices into `order` of the columns of the blocks `block_mask`."""
        return (block_mask.repeat(self.block_sizes) if self.has_groups else block_mask).nonzero()[0]

    def _select_columns(self, columns: Array) -> SmoothObjective:
        """Return the objective with the other coefficients fixed at 0."""
        design = ColumnSubset.from_design(self.objective.design, columns)
        return replace(self.objective, design=design, response_correlations=None)

    def _count_initial_columns(self) -> float:
        """Return the number of columns that a round may add, however small the support is."""
        design = self.objective.design
        count = (TALL_INITIAL_FACTOR if design.n > design.p else WIDE_INITIAL_FACTOR) * np.sqrt(design.p)
        if design.is_sparse:
            return max(count, SPARSE_ENTRIES_PER_ROW * design.n * design.p / (design.matrix.nnz + 1))
        return count

    def _run_steps(self, goal: Goal) -> None:
        """Take at least one step on the working set."""
        steps = self.steps
        solver = self.model_solver
        assert solver is not None
        for _ in range(MAX_STEPS_PER_ROUND):
            solver.stall_count = 0
            coef, fraction = solver.solve_next_model(self.lam, self.min_lam)
            is_far = not solver.is_near
            steps.take_step(
                coef, self._describe_ray(coef, solver.starts, solver.term_weights) if is_far else None
            )
            steps.error += fraction * steps.size
            self.slow_step_count += solver.stall_count + (
                steps.size < MAX_SLOW_SIZE and not steps.is_contracting
            )
            if goal is Goal.MINIMIZER:  # after an unexpectedly long step, other blocks may violate
                is_reached = steps.error <= TARGET_ERROR or steps.size > MAX_UNTESTED_SIZE
            else:
                is_reached = solver.is_near
            if is_reached or goal is Goal.ONE_STEP or self.slow_step_count > MAX_SLOW_STEPS:
                return
        self.slow_step_count = MAX_SLOW_STEPS + 1

    def _evaluate_all_columns(self) -> None:
        """Set `point` to that of `steps`. At a minimizer, the same pass over X gives `final_model`.

        Elsewhere, the gradient of a dense X outside the working set is left to `_update_gradient`.
        """
        objective = self.objective
        design = objective.design
        steps = self.steps
        point = steps.point
        slopes, _ = objective.get_derivatives(point)
        if steps.error <= TARGET_ERROR:
            curvatures = compute_curvatures(objective, point, steps.final_damping)
            sums, products, sums_of_squares = design.compute_column_moments(
                curvatures.weights, slopes, is_compiled=True
            )
            gradient, _ = objective.compute_gradient(slopes, products)
            self.gradient_errors[:] = 0.0
        elif design.is_sparse:
            gradient, _ = objective.compute_gradient(slopes)
        else:
            gradient = self.point.gradient.copy()
            gradient[self.columns] = point.gradient
            self.gradient_errors += self._estimate_gradient_change(slopes - self.tested_slopes)
            self.gradient_errors[self.working_mask] = 0.0
        self.tested_slopes[:] = slopes
        self.point = point._replace(
            coef=scatter_values(point.coef + 0.0, self.columns, design.p), gradient=gradient
        )
        if steps.error <= TARGET_ERROR:
            weighted_design = design.with_weights(curvatures.weights, (sums, sums_of_squares))
            self.final_model = build_row_model(objective, self.point, curvatures, weighted_design)

    def _estimate_gradient_change(self, slope_changes: Array) -> Array:
        """Return a likely bound on the change of each block's scaled gradient, for the `slope_changes` d.

        A column x that is unrelated to d has x'd / ||x|| of about ||d|| / sqrt(k), if both lie in a space of
        dimension k. An underestimate costs only a further round, because the last test reads every column.
        """
        design = self.objective.design
        if design.weights is not None:
            slope_changes = divide_or_zero(slope_changes, design.sqrt_weights)
        return self.deviation_counts * (np.linalg.norm(slope_changes) / np.sqrt(min(design.n, design.p)))

    def _update_gradient(self, block_mask: Array) -> bool:
        """Compute the gradient of the blocks `block_mask` where it is out of date. Return whether any was."""
        block_mask = block_mask & (self.gradient_errors > 0)
        if not block_mask.any():
            return False
        columns = self.order[self._find_positions(block_mask)]
        design = self.objective.design
        point = self.point
        products = multiply_columns(design, columns, self.tested_slopes)
        point.gradient[columns] = products - point.center_gradient * design.column_means[columns]
        self.gradient_errors *= ~block_mask
        return True

    def _describe_ray(self, coef: Array, starts: Array, term_weights: Array) -> Ray | None:
        """Return how the objective and the radii depend on a common scale of `coef`, if X is dense."""
        if not self.has_only_norms or self.objective.design.is_sparse:
            return None
        norms = term_weights[:, L1] @ np.abs(coef)
        if self.has_groups:
            norms += term_weights[:, GROUP, starts[:-1]] @ np.sqrt(np.add.reduceat(coef**2, starts[:-1]))
        if not norms.all():
            return None
        max_scale = min((radius / norms[index] for index, radius, _ in self.constraints), default=np.inf)
        return Ray(float(self.lam @ norms), max_scale) if max_scale > MIN_RAY_SCALE else None
