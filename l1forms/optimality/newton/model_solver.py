"""The quadratic models on one working set, solved roughly by the kernels of `solvers.working_set`.

Far from the minimizer, coordinate descent runs on the rows of sqrt(h) X or, if X is tall, on a Hessian from a
sample of its rows. Near it, one Hessian serves all the remaining steps. That is summed in float32, which
slows the convergence a little and does not change its limit, because the gradient is in float64.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.optimality.newton.column_subset import ColumnSubset
from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import (
    Curvatures,
    LocalModel,
    build_anchored_model,
    build_gram_model,
    compute_curvatures,
    compute_hessian,
    divide_or_zero,
    fits_float32,
)
from l1forms.optimality.newton.steps import TARGET_ERROR, NewtonSteps
from l1forms.optimality.newton.support import SupportSolver
from l1forms.optimality.newton.violations import measure_violations, project_gradient
from l1forms.problem.design import DesignMatrix
from l1forms.problem.design_kernels import sample_with_moments
from l1forms.solvers.working_set.kernels import GRAM, L1, LossData
from l1forms.solvers.working_set.newton import RadiusConstraint
from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem
from l1forms.utils.arrays import make_aligned
from l1forms.utils.typing import Array

INEXACT_TOLERANCE = 0.1  # of an inner solve, relative to the violation at its start
GRAM_INEXACT_TOLERANCE = 0.03  # the same, if the epochs read only the Hessian
TOLERANCE_MARGIN = 0.1  # the error of an inner solve, relative to that which the step has anyway
MIN_INEXACT_VIOLATION = 1e2  # in rounding errors; a smaller violation is solved exactly
MAX_INEXACT_RADIUS_SIZE = 0.1  # after a smaller step, a radius that the epochs do not enforce is met exactly
MIN_TALL_RATIO = 8  # rows per column, from which a Hessian costs less than the epochs on the rows
MAX_REUSE_ERROR = 0.1  # below it, a Hessian is likely to serve all the remaining steps
MAX_ROW_DRIFT = 1e-4  # of weighted rows that are reused; new ones cost only a few epochs
RELAXATION = 1.2  # the factor by which the coordinate steps on a sparse X are lengthened
MIN_RELAXED_FRACTION = 0.2  # columns per row; fewer are so nearly orthogonal that it would slow them
SAMPLED_ROWS_PER_COLUMN = 10
SAMPLE_ERROR = SAMPLED_ROWS_PER_COLUMN**-0.5
MAX_SAMPLE_DRIFT = 1.0
SAMPLE_REGULARIZATION = 0.02  # relative to the diagonal, for columns that are dependent on the sampled rows
MIN_SAMPLE_SIZE = 2000
MAX_SAMPLED_STEPS = 6
MAX_SUPPORT_ERROR = 0.02  # below it, a step is unlikely to change a sign


class ModelSolver:
    """The models of `steps`, whose objective has the columns of a working set, in blocks at `starts`.

    Each of their `bounds` is 0 or infinite.
    """

    def __init__(
        self,
        steps: NewtonSteps,
        starts: Array,
        term_weights: Array,
        constraints: Sequence[RadiusConstraint],
        bounds: Array | None,
    ) -> None:
        self.bounds = bounds
        self.steps = steps
        self.starts = starts
        self.term_weights = term_weights
        self.constraints = constraints
        is_lasso = len(term_weights) == 1 and np.count_nonzero(term_weights) == np.count_nonzero(
            term_weights[0, L1]
        )
        radius = constraints[0].radius if constraints else None
        self.support_solver = (
            SupportSolver(term_weights[0, L1], radius) if is_lasso and bounds is None else None
        )
        self.error_bound = 0.0  # of a scaled entry of the gradient
        self.stall_count = 0
        self._step_count = 0
        self._rows: LossData | None = None  # the weighted rows of the latest model that has no Hessian
        self._subproblem: WorkingSetSubproblem | None = None  # with the Hessian of the current model

    def solve_next_model(self, lam: Array, min_lam: Array) -> tuple[Array, float]:
        """Return a minimizer of the model at the current point and its relative tolerance. Update `lam`."""
        steps = self.steps
        self._step_count += 1
        if steps.model and steps.model.hessian_error and not self._may_sample():
            steps.model = None
        model = steps.update_model(self._build_model)
        has_gram = model.quadratic.cached_gram is not None
        if self.support_solver and has_gram and steps.error <= MAX_SUPPORT_ERROR:
            result = self.support_solver.solve_model(model.quadratic, lam[0])
            if result is not None and result[1] >= min_lam[0]:
                coef, lam[0] = result
                return coef, 0.0
        return self._run_descent(model, lam, min_lam)

    def _run_descent(self, model: LocalModel, lam: Array, min_lam: Array) -> tuple[Array, float]:
        steps = self.steps
        subproblem = self._update_subproblem(model)
        violation = self._measure_violation(model, np.where(min_lam > 0, min_lam, lam))
        error_bound = subproblem.compute_error_bound()
        self.error_bound = error_bound * np.sqrt(model.curvature_sum / steps.objective.design.weight_sum)
        max_fraction = GRAM_INEXACT_TOLERANCE if subproblem.loss.layout == GRAM else INEXACT_TOLERANCE
        error = min(max(steps.error, TARGET_ERROR), 1.0)
        fraction = min(max_fraction, max(steps.drift, error, TARGET_ERROR / error) * TOLERANCE_MARGIN)
        has_slow_radius = len(self.constraints) > 1 or any(degree > 1 for _, _, degree in self.constraints)
        if violation < MIN_INEXACT_VIOLATION * error_bound or (
            has_slow_radius and steps.size < MAX_INEXACT_RADIUS_SIZE
        ):
            fraction = 0.0
        subproblem.stall_count = 0
        subproblem.minimize_objective(self.constraints, lam, min_lam, fraction * violation)
        self.stall_count += subproblem.stall_count
        return subproblem.coef, fraction

    def _measure_violation(self, model: LocalModel, lam: Array) -> float:
        """Return the largest scaled violation of the KKT conditions at the model's anchor."""
        quadratic = model.quadratic
        gradient = quadratic.anchor_gradient.copy()  # a read-only array would be compiled separately
        gradient = project_gradient(gradient, quadratic.anchor, self.bounds)
        norms = replace_zeros(quadratic.design.column_norms)
        violations = np.empty(len(self.starts) - 1)
        residual = measure_violations(
            gradient, quadratic.anchor, norms, self.starts, lam, self.term_weights, violations
        )
        return violations.max(initial=residual)

    def _update_subproblem(self, model: LocalModel) -> WorkingSetSubproblem:
        """Return the subproblem at the model's anchor. It keeps what it has derived from the same Hessian."""
        quadratic = model.quadratic
        if self._rows:
            design = quadratic.design
            point = self.steps.point
            level_change = point.center_gradient / design.weight_sum if point.center_gradient else 0.0
            slopes, _ = self.steps.objective.get_derivatives(point)
            state = make_aligned(design.n + 1)
            state[:-1] = level_change * design.sqrt_weights - divide_or_zero(slopes, design.sqrt_weights)
            state[-1] = 0.0
        else:
            state = -quadratic.anchor_gradient
        subproblem = self._subproblem
        if subproblem is None:
            subproblem = self._subproblem = WorkingSetSubproblem(quadratic, None, self.bounds)
            coef = quadratic.anchor
            subproblem.set_blocks(np.arange(len(coef)), self.starts, self.term_weights, coef)
            subproblem.set_loss(self._rows or LossData(GRAM, quadratic.gram.copy()), state)
            design = quadratic.design
            if design.is_sparse and not subproblem.has_groups and design.p > MIN_RELAXED_FRACTION * design.n:
                subproblem.lipschitz_constants /= RELAXATION
        else:
            subproblem.coef = quadratic.anchor.copy()
            subproblem.state = state
        return subproblem

    @property
    def is_near(self) -> bool:
        """Whether the next Hessian is likely to be the last."""
        return self.steps.error <= MAX_REUSE_ERROR

    def _may_sample(self) -> bool:
        return self.steps.error > MAX_REUSE_ERROR and self._step_count <= MAX_SAMPLED_STEPS

    def _build_model(self, objective: SmoothObjective, point: Point, damping: float) -> LocalModel:
        """Form the Hessian if X is tall or the Hessian will be reused. Far from the minimizer, sample it."""
        self._subproblem = None
        design = objective.design
        is_tall = design.n >= MIN_TALL_RATIO * design.p
        if design.is_sparse or design.p > design.n or not (is_tall or self.is_near):
            return self._build_row_model(objective, point, damping)
        self._rows = None
        dtype = np.float32 if fits_float32(design) else float
        sample_size = max(SAMPLED_ROWS_PER_COLUMN * design.p, MIN_SAMPLE_SIZE)
        if not self._may_sample() or 3 * sample_size > design.n:
            return build_gram_model(objective, point, *compute_hessian(objective, point, damping, dtype))
        model = build_gram_model(
            objective, point, *_estimate_hessian(objective, point, damping, dtype, sample_size)
        )
        return replace(model, hessian_error=SAMPLE_ERROR, max_drift=MAX_SAMPLE_DRIFT)

    def _build_row_model(self, objective: SmoothObjective, point: Point, damping: float) -> LocalModel:
        """Return a model without a Hessian. Its weighted rows overwrite those of the previous one."""
        source = objective.design
        curvatures = compute_curvatures(objective, point, damping)
        assert isinstance(source, ColumnSubset)
        rows, moments = source.scale_rows(np.sqrt(curvatures.weights), self._rows)
        design = source.with_weights(curvatures.weights, (moments[0], moments[1]))
        self._rows = rows._replace(means=np.sqrt(design.weight_sum) * design.column_means)
        return build_anchored_model(objective, point, curvatures, design, max_drift=MAX_ROW_DRIFT)


def _estimate_hessian(
    objective: SmoothObjective, point: Point, damping: float, dtype: type, sample_size: int
) -> tuple[Curvatures, DesignMatrix, Array]:
    """Like `compute_hessian`, with the correlations of a systematic sample of the rows.

    A row is sampled in proportion to its weight. The diagonal is exact.
    """
    source = objective.design
    assert isinstance(source, ColumnSubset)
    curvatures = compute_curvatures(objective, point, damping)
    weights = curvatures.weights
    cumulative_weights = weights.cumsum()
    rows = cumulative_weights.searchsorted(
        cumulative_weights[-1] * (np.arange(sample_size) + 0.5) / sample_size
    )
    moments = np.empty((2, source.p))
    sample: Array = np.empty((source.p, sample_size), dtype)
    mean_scale = source.has_intercept / cumulative_weights[-1]
    columns = source.columns
    sample_with_moments(columns.matrix, columns.indices, weights, rows, mean_scale, moments, sample)
    design = source.with_weights(weights, (moments[0], moments[1]))
    gram = (sample @ sample.T).astype(float)
    scales = design.column_norms / np.sqrt(replace_zeros(gram.diagonal()))
    gram *= np.outer(scales, scales)
    np.fill_diagonal(gram, (1 + SAMPLE_REGULARIZATION) * design.column_norms**2)
    return curvatures, design, gram
