"""The objective of any model, evaluated by the expressions of its open CVXPY form, which no route solves.

A general expression has no formula for its rounding error. That error is estimated by how much the value
changes when each variable is perturbed by a few units in the last place.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np

from l1forms.analysis.verification.evaluation import Evaluation, FitEvaluation
from l1forms.modeling.fit import Fit
from l1forms.problem.cvxpy_form import Form
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

PERTURBATION = 64 * EPS  # relative, of each variable
PERTURBATION_COUNT = 3
PERTURBATION_FACTOR = 4  # the rounding-error bound, over the largest change that the perturbations cause

type Point = Sequence[Array]  # a value for each variable of a form


class FitErrors(NamedTuple):
    """The errors of a certified fit, relative to the scale of each quantity."""

    objective: float
    value: float  # of V(t), to which the errors of a minimizer contribute only in second order
    norm: float
    minimizer: float  # of lam and the norm at a knot, where it is about the square root of `objective`


EXACT_ERRORS = FitErrors(objective=1e-10, value=1e-13, norm=1e-11, minimizer=0.0)
INEXACT_ERRORS = FitErrors(objective=1e-7, value=1e-7, norm=1e-7, minimizer=1e-3)


def get_variables(form: Form) -> list[cp.Variable]:
    """Return the variables of a form, in the order of a `Point`."""
    return [form.coef] if form.intercept is None else [form.coef, form.intercept]


def get_point(fit: Fit, form: Form) -> Point:
    """Return the values that `fit` reports for the variables of `form`."""
    return [fit.coef] if form.intercept is None else [fit.coef, np.array(fit.intercept)]


def assign_point(form: Form, point: Point) -> None:
    for variable, value in zip(get_variables(form), point, strict=True):
        variable.project_and_assign(value)


class FormEvaluator:
    """Evaluates the loss, the penalties and the constraints of a penalized `form` at any point.

    The scales are the largest magnitudes among the fits so far, which begin with both ends of the path.
    """

    def __init__(self, form: Form, *, has_unique_fitted: bool) -> None:
        self.form = form
        self.has_unique_fitted = has_unique_fitted
        self.loss_scale = 0.0
        self.norm_scales = np.zeros(len(form.penalties))
        self.variable_scales = [np.zeros(variable.shape) for variable in get_variables(form)]

    def update_scales(self, point: Point, values: Array) -> None:
        """Include a fit in the scales. `values` are from `compute_values`."""
        self.loss_scale = max(self.loss_scale, abs(values[0]))
        self.norm_scales = np.maximum(self.norm_scales, np.abs(values[1:]))
        self.variable_scales = [np.maximum(old, np.abs(new)) for old, new in zip(self.variable_scales, point)]

    def compute_values(self, point: Point) -> Array:
        """Return the loss, followed by each penalty. A value is NaN or inf outside its domain."""
        assign_point(self.form, point)
        with np.errstate(all="ignore"):
            return np.array(
                [np.sum(expression.value) for expression in (self.form.loss, *self.form.penalties)]
            )

    def estimate_rounding_errors(self, point: Point, values: Array) -> Array:
        """Return the rounding-error bound of `values`, which are those of `point`."""
        rng = np.random.default_rng(0)
        changes = [EPS * np.abs(values)]
        for _ in range(PERTURBATION_COUNT):
            perturbed = [value * (1 + PERTURBATION * rng.uniform(-1, 1, value.shape)) for value in point]
            changes.append(np.abs(self.compute_values(perturbed) - values))
        return PERTURBATION_FACTOR * np.nanmax(changes, axis=0)

    def compute_violation(self, point: Point) -> float:
        """Return the largest violation of a constraint, relative to the magnitude of its arguments."""
        assign_point(self.form, point)
        variable_scale = max(float(scale.max()) for scale in self.variable_scales)
        violations = [0.0]
        for constraint in self.form.problem.constraints:
            scale = max(variable_scale, *(np.abs(argument.value).max() for argument in constraint.args))
            violations.append(np.max(constraint.violation()) / (scale or 1.0))
        return float(np.max(violations))


class EvaluatedPoint(Evaluation):
    """The loss and the penalties at any point."""

    def __init__(self, evaluator: FormEvaluator, point: Point) -> None:
        self.evaluator = evaluator
        self.point = point
        self.values = evaluator.compute_values(point)
        self.loss = float(self.values[0])
        self.norms = tuple(self.values[1:].tolist())

    @property
    def loss_scale(self) -> float:
        return self.evaluator.loss_scale or 1.0

    @cached_property
    def rounding_errors(self) -> Array:
        """The rounding-error bound of each entry of `values`."""
        return self.evaluator.estimate_rounding_errors(self.point, self.values)

    def bound_objective_error(self, lams: Sequence[float | None]) -> float:
        return float(self.rounding_errors @ [1.0, *(lam or 0.0 for lam in lams)])


class EvaluatedConvexFit(EvaluatedPoint, FitEvaluation):
    """A fit of any route. `values` has the form's penalties, and `norms` the reported ones."""

    def __init__(self, evaluator: FormEvaluator, fit: Fit) -> None:
        EvaluatedPoint.__init__(self, evaluator, get_point(fit, evaluator.form))
        FitEvaluation.__init__(self, fit)
        evaluator.update_scales(self.point, self.values)
        self.errors = EXACT_ERRORS if fit.exact else INEXACT_ERRORS
        self.unrefined_duals: Sequence[float | None] = [None] * len(fit.terms)

    @property
    def norm_errors(self) -> list[float]:
        return list(self.rounding_errors[1:] + self.errors.norm * self.evaluator.norm_scales)

    def _bound_error(self, lams: Sequence[float | None], relative_error: float) -> float:
        norm_errors = zip(lams, self.norms, self.norm_errors)
        loss_error = self.rounding_errors[0] + relative_error * self.loss_scale
        return loss_error + sum(
            lam * (error + relative_error * abs(norm)) for lam, norm, error in norm_errors if lam
        )

    def bound_objective_error(self, lams: Sequence[float | None]) -> float:
        return self._bound_error(lams, self.errors.objective)

    def bound_linear_error(self, other: EvaluatedPoint) -> float:
        return self.errors.objective * self.loss_scale

    def bound_lam_deviation(self, term_index: int) -> float:
        return self.errors.minimizer * self.loss_scale / (self.evaluator.norm_scales[term_index] or 1.0)

    def bound_norm_deviation(self, term_index: int) -> float:
        return self.errors.minimizer * self.evaluator.norm_scales[term_index]

    def bound_value_error(self) -> float:
        binding_terms = (term for term in self.fit.terms if term.lam > 0)
        radius_error = sum(term.lam * abs(term.norm - term.radius) for term in binding_terms)
        return self._bound_error(self.lams, self.errors.value) + radius_error

    def compute_relative_distance(self, other: EvaluatedConvexFit) -> float | None:
        if not self.evaluator.has_unique_fitted:
            return None
        return float(np.sqrt(np.mean((self._observed_fitted - other._observed_fitted) ** 2))) / self._spread

    def bound_distance_error(self) -> float:
        """Return the rounding error of the fitted values, and of the addends of X b, which can cancel."""
        design = self.fit.canonical.convex_problem.design
        addend_size = np.linalg.norm(design.column_norms * self.fit.optimum.coef) / np.sqrt(design.weight_sum)
        errors = np.abs(self._compute_fitted(PERTURBATION * addend_size) - self._observed_fitted)
        return float((errors + PERTURBATION * np.abs(self._observed_fitted)).max()) / self._spread

    @cached_property
    def _observed_fitted(self) -> Array:
        return self._compute_fitted(0.0)

    def _compute_fitted(self, eta_shift: float) -> Array:
        """Return the fitted values of the canonical rows at eta + `eta_shift`, with 0 at a weight of 0."""
        problem = self.fit.canonical.convex_problem
        eta = problem.design.matvec(self.fit.optimum.coef) + (self.fit.optimum.center + eta_shift)
        fitted = problem.loss.apply_inverse_link(eta if problem.offset is None else eta + problem.offset)
        return np.where(problem.design.explicit_weights > 0, fitted, 0.0)

    @cached_property
    def _spread(self) -> float:
        """The standard deviation of y, or a positive substitute if that is 0."""
        problem = self.fit.canonical.convex_problem
        y = (problem.quadratic.y if problem.y is None else problem.y)[problem.design.explicit_weights > 0]
        return float(y.std() or np.abs(y).max() or 1.0)
