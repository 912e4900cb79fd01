"""The verifier of any convex loss and penalty. It uses only values of the open CVXPY form.

A minimizer b of the Lagrangian L has L(x) >= L(b) at every feasible x. That is tested at points near b, which
exposes a wrong gradient, and at CVXPY's own solution of the open form, which exposes a wrong face.
"""

import warnings
from collections.abc import Iterator

import cvxpy as cp
import numpy as np

from l1forms.analysis.verification.checks import (
    DEFAULT_LAM_DIVISOR,
    SOLVER_OBJECTIVE_TOLERANCE,
    RadiusRange,
    Verifier,
)
from l1forms.analysis.verification.form_evaluation import (
    EvaluatedConvexFit,
    EvaluatedPoint,
    FormEvaluator,
    Point,
    assign_point,
    get_variables,
)
from l1forms.analysis.verification.results import Check
from l1forms.modeling.fit import Fit
from l1forms.modeling.model import Model
from l1forms.paths.endpoints import EndpointSolver
from l1forms.problem.losses import SquaredLoss
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.problem import Hyperparameters
from l1forms.problem.smooth_losses import ExponentialFamily, SmoothLoss

PROBE_STEPS = (1e-2, -1e-2, 1e-4, -1e-4)  # relative to the scale of a variable
PROBED_ENTRY_COUNT = 3  # of each variable of each fit, drawn at random
ENTRIES_PER_ROW = 30  # the cost of a row of the loss or of D in a cone program, in entries of X
ENTRY_COST = 3  # of an entry of X, over its cost in least squares, where X is compressed
MAX_PATH_ENTRIES = 30_000  # of a form whose path is traced for its knots
MAX_FULL_PATH_ENTRIES = 3000  # a larger form's path is traced only down to lam_max / 2
MAX_FEASIBILITY_ERROR = 1e-8  # relative, of a point that is compared with a fit
RADIUS_ERROR_FACTOR = 10  # the error bound of radius_max, over that of the unpenalized norm
FIRST_LAM_DIVISOR = 1e3  # the first lam of a path without a finite lam_max, over the default lam


class ConvexVerifier(Verifier[EvaluatedConvexFit]):
    """Compares each fit with other points, by the value of the CVXPY expressions."""

    def __init__(self, model: Model, solver: str) -> None:
        super().__init__(model, solver)
        problem = self.canonical.convex_problem
        is_structured = all(isinstance(term, StructuredPenalty) for term in expand_sums(problem.penalties))
        self.has_face = is_structured and isinstance(problem.loss, SquaredLoss | SmoothLoss)
        self.has_unique_multiplier = self.has_face and self.term_count == 1 and problem.constraints is None
        self._evaluator = FormEvaluator(
            model.form(lam=[0.0] * self.term_count),
            has_unique_fitted=isinstance(problem.loss, SquaredLoss | ExponentialFamily),
        )
        self._rng = np.random.default_rng(0)

    def evaluate_fit(self, fit: Fit) -> EvaluatedConvexFit:
        if not (fit.exact or self._evaluator.loss_scale or any(term.lam for term in fit.terms)):
            # The unpenalized loss can be 0 up to the solver's tolerance, which is no scale for its error.
            # A loss with a kink stays 0 up to a positive lam, so the scale comes from lam_max.
            lams = [DEFAULT_LAM_DIVISOR * self.compute_default_lam(index) for index in range(self.term_count)]
            EvaluatedConvexFit(self._evaluator, self.model.solve(lam=lams))
        return EvaluatedConvexFit(self._evaluator, fit)

    def estimate_form_entries(self) -> int:
        problem = self.canonical.convex_problem
        row_count = problem.design.n + sum(penalty.operator.shape[0] for penalty in problem.penalties)
        return ENTRY_COST * problem.design.matrix.size + ENTRIES_PER_ROW * row_count

    def get_unrefined_dual(self, evaluated: EvaluatedConvexFit, term_index: int) -> float | None:
        return evaluated.unrefined_duals[term_index]

    def get_radius_interval(
        self, evaluated: EvaluatedConvexFit, term_index: int
    ) -> tuple[float, float] | None:
        if self.has_face and self._evaluator.has_unique_fitted:
            return None
        return evaluated.fit.terms[term_index].radius_interval

    def _make_endpoint_solver(self, term_index: int, parameters: Hyperparameters) -> EndpointSolver:
        return EndpointSolver(self.canonical.route, self.canonical.to_canonical(parameters), term_index)

    def compute_default_lam(self, term_index: int) -> float:
        lam_max = self.model.lam_max(term_index)
        if lam_max < np.inf:
            return lam_max / DEFAULT_LAM_DIVISOR
        endpoints = self._make_endpoint_solver(term_index, Hyperparameters.make_unpenalized(self.term_count))
        has_minimizer = self.model.radius_max(term_index) < np.inf
        first_lam, _ = endpoints.solve_first(lam_max, endpoints.solve_at_lam(0.0) if has_minimizer else None)
        return first_lam * self.canonical.loss_unit / FIRST_LAM_DIVISOR

    def find_radius_range(
        self,
        term_index: int,
        parameters: Hyperparameters,
        max_radius: float,
        unpenalized: EvaluatedConvexFit | None,
    ) -> RadiusRange:
        loss_unit = self.canonical.loss_unit
        endpoints = self._make_endpoint_solver(term_index, parameters)
        lam_max = self.model.lam_max(term_index, parameters.replace_term(term_index).lam) / loss_unit
        first_lam, optimum = endpoints.solve_first(lam_max, unpenalized.fit.optimum if unpenalized else None)

        def solve_at_lam(canonical_lam: float) -> EvaluatedConvexFit:
            return self.solve_and_check(parameters.replace_term(term_index, lam=canonical_lam * loss_unit))

        first = solve_at_lam(optimum.get_lam(term_index))
        last = unpenalized or solve_at_lam(endpoints.solve_open_end(lam_max, first_lam).get_lam(term_index))
        upper = max_radius if unpenalized else last.norms[term_index]
        lower = min(first.norms[term_index], upper)
        if lam_max < np.inf and abs(lower) <= first.norm_errors[term_index]:
            lower = 0.0
        error_bound = RADIUS_ERROR_FACTOR * last.norm_errors[term_index]
        width = upper - lower if upper - lower > error_bound else abs(upper) or 1.0
        # An inexact fit gives a minimum radius other than 0 too roughly for a solve at that radius.
        includes_lower = lam_max < np.inf and (first.fit.exact or lower == 0)
        return RadiusRange(lower, upper, width, error_bound, includes_lower)

    def select_path_lam_min(self, term_index: int, parameters: Hyperparameters) -> float | None:
        has_knots = not self.has_face and self.results.is_exact
        entry_count = self.estimate_form_entries()
        if not has_knots or entry_count > MAX_PATH_ENTRIES:
            return None
        if entry_count <= MAX_FULL_PATH_ENTRIES:
            return 0.0
        lam_max = self.model.lam_max(term_index, parameters.replace_term(term_index).lam)
        return lam_max / 2 if lam_max < np.inf else 0.0

    def check_optimality(self, evaluated: EvaluatedConvexFit) -> None:
        results = self.results
        for norm, expected, tolerance in zip(evaluated.norms, evaluated.values[1:], evaluated.norm_errors):
            results.record_error(Check.KKT, abs(norm - expected), tolerance, "the norm differs from P(b)")
        error = abs(evaluated.fit.loss - evaluated.loss)
        description = "fit.loss differs from the CVXPY loss"
        self.record_objective_error(
            Check.FORMS, evaluated, error, evaluated.bound_objective_error([]), description
        )
        violation = self._evaluator.compute_violation(evaluated.point)
        results.record_error(Check.KKT, violation, evaluated.errors.objective, "a constraint is violated")
        if not evaluated.has_finite_lams:
            return
        intercept = self._evaluator.form.intercept
        for variable_index, variable in enumerate(get_variables(self._evaluator.form)):
            points = self._iter_probes(evaluated.point, variable_index)
            feasible = (point for point in points if self._evaluator.compute_violation(point) <= violation)
            neighbors = [EvaluatedPoint(self._evaluator, point) for point in feasible]
            neighbors = [neighbor for neighbor in neighbors if np.isfinite(neighbor.values).all()]
            if neighbors:
                best = min(neighbors, key=lambda neighbor: neighbor.compute_objective(evaluated.lams))
                check = Check.INTERCEPT if variable is intercept else Check.KKT
                self._check_lower_bound(check, evaluated, best, f"a small change in {variable.name()}")

    def _iter_probes(self, point: Point, variable_index: int) -> Iterator[Point]:
        """Yield `point` with one entry moved, or a variable rescaled, which keeps its zeros and ties."""
        value = point[variable_index]
        scale = self._evaluator.variable_scales[variable_index]
        directions = [value] if value.size > 1 else []
        for flat_index in self._rng.choice(value.size, min(value.size, PROBED_ENTRY_COUNT), replace=False):
            direction = np.zeros(value.shape)
            direction.flat[flat_index] = scale.flat[flat_index] or scale.max() or 1.0
            directions.append(direction)
        for direction in directions:
            for step in PROBE_STEPS:
                yield [*point[:variable_index], value + step * direction, *point[variable_index + 1 :]]

    def _check_lower_bound(
        self,
        check: Check,
        evaluated: EvaluatedConvexFit,
        other: EvaluatedPoint,
        subject: str,
        slack: float = 0.0,
    ) -> float:
        """Test that the Lagrangian at `other` is not lower by over `slack`. Return its excess there."""
        lams = evaluated.lams
        excess = other.compute_objective(lams) - evaluated.compute_objective(lams)
        tolerance = evaluated.bound_objective_error(lams) + slack
        if excess < -tolerance:
            tolerance += other.bound_objective_error(lams) + evaluated.bound_multiplier_effect(other)
        self.record_objective_error(check, evaluated, -excess, tolerance, f"{subject} lowers the objective")
        return excess

    def check_cvxpy_form(self, evaluated: EvaluatedConvexFit) -> None:
        fit = evaluated.fit
        parameters = fit.user_parameters
        form = self.model.form(lam=parameters.lam, radius=parameters.radius)
        assign_point(form, evaluated.point)
        tolerance = evaluated.bound_objective_error(parameters.lam)
        objectives = {"fit.objective": fit.objective, "the CVXPY objective": form.problem.objective.value}
        for subject, objective in objectives.items():
            error = abs(objective - evaluated.optimal_value)
            description = f"{subject} differs from the recomputed objective"
            self.record_objective_error(Check.FORMS, evaluated, error, tolerance, description)
        for term_index, (bound, radius) in enumerate(zip(form.bounds, parameters.radius)):
            if bound is not None and radius is not None:
                error = abs(np.sum(bound.expr.value) - (evaluated.norms[term_index] - radius))
                tolerance = evaluated.norm_errors[term_index] + evaluated.errors.norm * abs(radius)
                self.results.record_error(
                    Check.FORMS, error, tolerance, "the CVXPY bound differs from norm - radius"
                )

    def check_unrefined_coef(self, evaluated: EvaluatedConvexFit) -> None:
        """Solve the open form with Clarabel, without scaling or refinement, and compare the result."""
        parameters = evaluated.fit.user_parameters
        form = self.model.form(lam=parameters.lam, radius=parameters.radius)
        unrefined = None
        if _solve_quietly(form.problem):
            point = [np.array(variable.value) for variable in get_variables(form)]
            unrefined = EvaluatedPoint(self._evaluator, point)
            violation = self._evaluator.compute_violation(point)
        if unrefined is None or not np.isfinite(unrefined.values).all() or violation > MAX_FEASIBILITY_ERROR:
            self.results.notes.append(f"CVXPY could not solve the open form{self.results.location}.")
            return
        evaluated.unrefined_duals = [
            None if bound is None else float(np.sum(bound.dual_value)) for bound in form.bounds
        ]
        if not evaluated.has_finite_lams:
            return
        slack = SOLVER_OBJECTIVE_TOLERANCE / 2 * evaluated.loss_scale if violation else 0.0
        excess = self._check_lower_bound(
            Check.UNREFINED_COEF, evaluated, unrefined, "CVXPY's solution", slack
        )
        value_error = abs(unrefined.compute_objective(parameters.lam) - evaluated.optimal_value)
        excess_error = evaluated.bound_objective_error(evaluated.lams)
        self.check_unrefined_duals(
            evaluated, evaluated.unrefined_duals, max(excess, value_error), excess_error
        )

    def record_duality_gap(self, duality_gap: float, tolerance: float) -> None:
        """Test weak duality. The open form is not scaled, so a large gap is CVXPY's own error."""
        if duality_gap > tolerance:
            self.results.notes.append(f"The dual of the open form is inaccurate{self.results.location}.")
        else:
            description = "the dual objective at dual_value differs from V"
            self.results.record_error(Check.UNREFINED_DUAL, abs(duality_gap), tolerance, description)


def _solve_quietly(problem: cp.Problem) -> bool:
    """Solve with Clarabel, and return whether it reports an optimum."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        try:
            problem.solve("CLARABEL")
        except cp.SolverError:
            return False
    return bool(problem.status == cp.OPTIMAL)
