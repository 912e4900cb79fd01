"""The verifier of least squares with structured penalties, whose rounding errors have closed-form bounds."""

import numpy as np

from l1forms.analysis.measures import GradientAnalyzer, compute_violations
from l1forms.analysis.verification import kkt
from l1forms.analysis.verification.checks import DEFAULT_LAM_DIVISOR, RadiusRange, Verifier
from l1forms.analysis.verification.least_squares_evaluation import EvaluatedCoef, EvaluatedFit
from l1forms.analysis.verification.results import Check
from l1forms.modeling.fit import Fit
from l1forms.modeling.model import Model
from l1forms.optimality.pipeline import compute_min_radius
from l1forms.paths.dispatch import is_piecewise_linear
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.registry import estimate_form_entries, is_small

RADIUS_ROUNDING = 1e-15  # of the subtraction in norm - radius, relative to the radius
RADIUS_ERROR_FACTOR = 1e3  # the error bound of radius_max, over the rounding error of the unpenalized norm
MAX_FULL_PATH_ROWS = 200  # of D; a longer path is traced only down to lam_max / 2


class LeastSquaresVerifier(Verifier[EvaluatedFit]):
    """Recomputes the objective and the KKT conditions from the residuals."""

    def __init__(self, model: Model, solver: str) -> None:
        super().__init__(model, solver)
        self.problem = self.canonical.problem
        self.has_unique_multiplier = self.term_count == 1 and self.problem.constraints is None
        self._analyzer = GradientAnalyzer(self.problem)

    def evaluate_fit(self, fit: Fit) -> EvaluatedFit:
        return EvaluatedFit(fit)

    def select_solver(self, *, use_cvxpy: bool) -> str:
        return "clarabel" if use_cvxpy and self.solver == "auto" else self.solver

    def estimate_form_entries(self) -> int:
        return estimate_form_entries(self.problem)

    def check_optimality(self, evaluated: EvaluatedFit) -> None:
        kkt.check_intercept(self.results, evaluated)
        kkt.check_reported_coef(self.results, evaluated)
        kkt.check_norms(self.results, evaluated)
        kkt.check_kkt(self.results, evaluated, self._analyzer)

    def compute_default_lam(self, term_index: int) -> float:
        penalty = self.problem.penalties[term_index]
        if penalty.has_kink and not (penalty.is_curved and self.problem.constraints):
            return self.model.lam_max(term_index) / DEFAULT_LAM_DIVISOR
        # lam_max may be infinite, so estimate the scale of lam from the Frobenius norms of X and D.
        quadratic = self.problem.quadratic
        operator_norm = np.linalg.norm(penalty.operator.matrix.data) or 1.0
        norm_ratio = np.linalg.norm(quadratic.design.column_norms) / operator_norm
        second_factor = norm_ratio if penalty.is_quadratic else quadratic.y_norm
        return float(self.canonical.loss_unit * norm_ratio * second_factor) / DEFAULT_LAM_DIVISOR

    def find_radius_range(
        self,
        term_index: int,
        parameters: Hyperparameters,
        max_radius: float,
        unpenalized: EvaluatedFit | None,
    ) -> RadiusRange:
        assert unpenalized is not None
        penalty = self.problem.penalties[term_index]
        lower = compute_min_radius(self.problem, self.canonical.to_canonical(parameters), term_index)
        upper = max_radius
        error_bound = RADIUS_ERROR_FACTOR * unpenalized.support_errors[term_index]
        width = upper - lower
        if width <= error_bound:
            reference_rows = penalty.operator.abs_matvec(self.problem.quadratic.reference_scale)
            width = max(penalty.compute_value(reference_rows), upper) or 1.0
        # A curved bound that is tangent to the linear constraints has no multiplier.
        return RadiusRange(lower, upper, width, error_bound, not (penalty.is_curved and lower > 0))

    def select_path_lam_min(self, term_index: int, parameters: Hyperparameters) -> float | None:
        other_parameters = parameters.replace_term(term_index)
        if not is_piecewise_linear(self.problem, other_parameters, term_index):
            return None
        row_count = self.problem.penalties[term_index].operator.shape[0]
        if is_small(self.problem) and row_count <= MAX_FULL_PATH_ROWS:
            return 0.0
        return self.model.lam_max(term_index, other_parameters.lam) / 2

    def check_cvxpy_form(self, evaluated: EvaluatedFit) -> None:
        fit = evaluated.fit
        parameters = fit.user_parameters
        residual_error = evaluated.centering_error * np.sqrt(evaluated.design.weight_sum)
        error = abs(fit.objective - evaluated.optimal_value)
        tolerance = evaluated.bound_objective_error(parameters.lam, residual_error)
        description = "fit.objective differs from the recomputed objective"
        self.record_objective_error(Check.FORMS, evaluated, error, tolerance, description)

        form = self.model.form(lam=parameters.lam, radius=parameters.radius)
        form.coef.value = fit.coef
        if form.intercept is not None:
            form.intercept.value = fit.intercept
        reported = evaluated.user_coef_evaluation
        error = abs(form.problem.objective.value - evaluated.optimal_value)
        tolerance = reported.bound_objective_error(parameters.lam, residual_error)
        description = "the CVXPY objective differs from the recomputed objective"
        self.record_objective_error(Check.FORMS, evaluated, error, tolerance, description)

        for term_index, (bound, radius) in enumerate(zip(form.bounds, parameters.radius)):
            if bound is not None and radius is not None:
                error = abs(float(bound.expr.value) - (evaluated.norms[term_index] - radius))
                tolerance = reported.norm_errors[term_index] + RADIUS_ROUNDING * radius
                description = "the CVXPY bound differs from norm - radius"
                self.results.record_error(Check.FORMS, error, tolerance, description, radius or np.inf)

    def check_unrefined_coef(self, evaluated: EvaluatedFit) -> None:
        """Test L(x) - L(b) >= c ||X (x - b)||² at the solver's unrefined coefficients x.

        The inequality is true for every x if b minimizes the Lagrangian L, whose loss is c RSS.
        """
        solution = evaluated.fit.solution
        if solution.unrefined_coef is None or not evaluated.has_finite_lams:
            return
        lams = evaluated.lams
        unrefined = EvaluatedCoef(self.canonical, solution.unrefined_coef)
        excess = unrefined.compute_objective(lams) - evaluated.compute_objective(lams)
        constraints = evaluated.problem.constraints
        if constraints is not None:
            violations = compute_violations(constraints, unrefined.b)
            excess += 2 * unrefined.loss_factor * float(np.abs(solution.iterate.duals[-1]) @ violations)
        for penalty, row_duals in zip(evaluated.problem.penalties, solution.iterate.duals):
            # A row of infinite weight is a constraint too, and its term may hold its dual.
            violations = np.abs(penalty.operator.matvec(unrefined.b)) * penalty.get_unbounded_mask()
            excess += 2 * unrefined.loss_factor * float(np.abs(row_duals) @ violations)
        min_excess = unrefined.loss_factor * unrefined.compute_fitted_distance(evaluated) ** 2
        tolerance = unrefined.bound_objective_error(lams) + evaluated.bound_objective_error(lams)
        tolerance += evaluated.bound_linear_error(unrefined)
        scale = max(evaluated.loss_scale, evaluated.compute_objective(lams))
        description = "the unrefined objective is below the lower bound that the fit implies"
        self.results.record_error(Check.UNREFINED_COEF, min_excess - excess, tolerance, description, scale)
        duals = [term.dual_value for term in evaluated.fit.terms]
        self.check_unrefined_duals(evaluated, duals, excess, tolerance)
