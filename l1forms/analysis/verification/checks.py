"""The checks that compare fits: the two forms, the unrefined solver output, and neighboring radii.

V(t) is the optimal value of the constrained form at radius t.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from l1forms.analysis.verification.evaluation import Accuracy, FitEvaluation
from l1forms.analysis.verification.results import Check, CheckResults
from l1forms.errors import InputError, SolveError
from l1forms.modeling.fit import Fit
from l1forms.modeling.model import Model
from l1forms.problem.problem import Hyperparameters

LAM_ROUNDING = 1e-14  # relative
SOLVER_OBJECTIVE_TOLERANCE = 1e-6  # of an unrefined objective, relative to the loss scale
SOLVER_DUAL_TOLERANCE = 1e-4  # an unrefined dual within this relative distance of lam passes without a solve
DUALITY_GAP_FACTOR = 100  # the tolerance of the dual objective, over that of the primal objective
DEFAULT_LAM_DIVISOR = 10  # lam_max over the default lam of a term that is not constrained


class RadiusRange(NamedTuple):
    """The radii of one term that are tested."""

    lower: float  # the minimum radius, or the norm at a large lam if lam_max is infinite
    upper: float  # radius_max, or the norm at a small lam if that is infinite
    width: float  # upper - lower, or a typical norm if the range is empty
    error_bound: float  # of `upper`
    includes_lower: bool  # whether the constrained form is solved at `lower`


class Verifier[E: FitEvaluation](ABC):
    """Solves `model` through its public methods, and records the checks of each fit in `results`.

    A subclass evaluates the fits, and implements the checks that depend on the loss and the penalties.
    """

    has_unique_multiplier = False  # whether statement 7 requires `lam_interval` to be a point

    def __init__(self, model: Model, solver: str) -> None:
        self.model = model
        self.solver = solver
        self.canonical = model.canonical
        self.term_count = len(self.canonical.convex_problem.penalties)
        self.results = CheckResults()
        self._penalized_fits: list[tuple[E, bool]] = []  # each with its `use_cvxpy`

    @property
    def accuracy(self) -> Accuracy:
        return self.results.accuracy

    @abstractmethod
    def evaluate_fit(self, fit: Fit) -> E:
        """Recompute the objective of `fit`."""

    @abstractmethod
    def estimate_form_entries(self) -> int:
        """Return the size of the CVXPY form, as a measure of the time to solve it."""

    @abstractmethod
    def compute_default_lam(self, term_index: int) -> float:
        """Return a lam at which the term shrinks the fit moderately."""

    @abstractmethod
    def find_radius_range(
        self, term_index: int, parameters: Hyperparameters, max_radius: float, unpenalized: E | None
    ) -> RadiusRange:
        """Return the radii to test. `unpenalized` is the fit at lam = 0, or None if there is none."""

    @abstractmethod
    def select_path_lam_min(self, term_index: int, parameters: Hyperparameters) -> float | None:
        """Return the lam down to which the path is traced for its knots, or None to test no knots."""

    @abstractmethod
    def check_optimality(self, evaluated: E) -> None:
        """Test the optimality conditions of one fit, without the route's duals or certificate."""

    @abstractmethod
    def check_cvxpy_form(self, evaluated: E) -> None:
        """Test `fit.objective`, and the CVXPY objective and bounds at the fit, against recomputed values."""

    @abstractmethod
    def check_unrefined_coef(self, evaluated: E) -> None:
        """Test the fit against CVXPY's own solution of the same form."""

    def select_solver(self, *, use_cvxpy: bool) -> str:
        """Return the `solver` argument of a solve whose result is compared with CVXPY's, if `use_cvxpy`."""
        return self.solver

    def get_unrefined_dual(self, evaluated: E, term_index: int) -> float | None:
        """Return CVXPY's own multiplier of a term's radius, if it has been computed."""
        return evaluated.fit.terms[term_index].dual_value

    def get_radius_interval(self, evaluated: E, term_index: int) -> tuple[float, float] | None:
        """Return the norms of the minimizers at the fit's lam, or None if that check does not apply."""
        return None

    def make_penalized(self, lams: Sequence[float]) -> Hyperparameters:
        """Return the hyperparameters that penalize every term."""
        return Hyperparameters(tuple(lams), (None,) * self.term_count)

    def solve_and_check(self, parameters: Hyperparameters, *, use_cvxpy: bool = False) -> E:
        """Solve without a warm start, and check the optimality conditions."""
        fit = self._solve_model(parameters, self.select_solver(use_cvxpy=use_cvxpy))
        self.results.record_condition(Check.SOLVED, fit.certificate.ok, "a returned fit is not certified")
        self.results.is_exact &= fit.exact
        evaluated = self.evaluate_fit(fit)
        self.check_optimality(evaluated)
        return evaluated

    def _solve_model(self, parameters: Hyperparameters, solver: str) -> Fit:
        """Solve with `solver`. If the caller of `verify` did not choose it, its failure is only a note."""
        try:
            return self.model.solve(lam=parameters.lam, radius=parameters.radius, solver=solver)
        except SolveError:
            if solver == self.solver:
                raise
        self.results.notes.append(f"CVXPY found no certified fit{self.results.location}.")
        return self._solve_model(parameters, self.solver)

    def solve_penalized(self, lams: Sequence[float], *, use_cvxpy: bool) -> E:
        """Return the checked fit of the penalized form. An earlier fit at the same `lams` is reused."""
        for evaluated, used_cvxpy in self._penalized_fits:
            if used_cvxpy >= use_cvxpy and np.allclose(evaluated.lams, lams, rtol=LAM_ROUNDING, atol=0):
                return evaluated
        evaluated = self.solve_and_check(self.make_penalized(lams), use_cvxpy=use_cvxpy)
        if use_cvxpy:
            self.check_unrefined_coef(evaluated)
        self._penalized_fits.append((evaluated, use_cvxpy))
        return evaluated

    def solve_with_warm_start(self, parameters: Hyperparameters, warm_start: E) -> E:
        canonical = self.canonical
        hyperparameters = canonical.to_canonical(parameters)
        optimum = canonical.route.solve_problem(hyperparameters, "auto", warm_start.fit.optimum)
        return self.evaluate_fit(Fit(canonical, optimum, parameters))

    def compare_fits(self, check: Check, first: E, second: E, context: str) -> None:
        """Test that two fits minimize the same Lagrangian, that of `second`.

        Their fitted values are compared where those are unique, and otherwise their penalized objectives.
        `context` identifies the fits in the failure message.
        """
        distance = first.compute_relative_distance(second)
        if distance is not None:
            tolerance = max(self.accuracy.fitted, first.bound_distance_error())
            self.results.record_error(check, distance, tolerance, f"the fitted values {context} differ", 1.0)
        elif second.has_finite_lams:
            self._compare_objectives(check, first, second, context)

    def _compare_objectives(self, check: Check, first: E, second: E, context: str) -> None:
        """Test that the Lagrangian of `second` has the same value at both fits."""
        lams = second.lams
        error = abs(first.compute_objective(lams) - second.compute_objective(lams))
        tolerance = first.bound_objective_error(lams) + second.bound_objective_error(lams)
        tolerance += first.bound_linear_error(second)
        tolerance += second.bound_multiplier_effect(first)
        self.record_objective_error(
            check, second, error, tolerance, f"the penalized objectives {context} differ"
        )

    def record_objective_error(
        self, check: Check, evaluated: E, error: float, tolerance: float, description: str
    ) -> None:
        """Record a difference between objectives that are close to that of `evaluated`."""
        scale = max(evaluated.loss_scale, evaluated.optimal_value)
        self.results.record_error(check, error, tolerance, description, scale)

    def append_row(
        self,
        constrained: E,
        penalized: E | None,
        term_index: int,
        label: str,
        finite_difference: float | None,
    ) -> None:
        """Append one radius to the table of the report."""
        term = constrained.fit.terms[term_index]
        distance = None if penalized is None else constrained.compute_relative_distance(penalized)
        try:
            nonzero_count = int(np.count_nonzero(~term.zero))
        except InputError:  # the term has no exact zeros
            nonzero_count = None
        row: dict[str, Any] = {"term": term_index} if self.term_count > 1 else {}
        row |= {
            "at": label,
            "radius": term.radius,
            "dual_value": self.get_unrefined_dual(constrained, term_index),
            "lam": term.lam,
            "slope": finite_difference,
            "nonzero": nonzero_count,
            "distance": distance and float(f"{distance:.2g}"),
        }
        radius_interval = self.get_radius_interval(constrained, term_index)
        if radius_interval is not None:
            lam_deviation = constrained.bound_lam_deviation(term_index)
            norm_deviation = constrained.bound_norm_deviation(term_index)
            row["lam_interval"] = _collapse_interval(term.lam_interval, term.lam, lam_deviation)
            row["radius_interval"] = _collapse_interval(radius_interval, term.norm, norm_deviation)
        self.results.append_row(row, is_min_radius=term.lam_interval[1] == np.inf and term.lam < np.inf)

    def check_equivalence(self, parameters: Hyperparameters, *, use_cvxpy: bool) -> tuple[E, E | None]:
        """Solve the constrained form, then the penalized form at its multipliers, and compare them.

        Return both fits. The penalized one is None if a multiplier is infinite.
        """
        check = Check.CONSTRAINED_SOLVES_PENALIZED
        constrained = self.solve_and_check(parameters, use_cvxpy=use_cvxpy)
        lams = constrained.lams
        for term_index, radius in enumerate(parameters.radius):
            if radius is not None:
                excess = constrained.norms[term_index] - radius
                error = abs(excess) if lams[term_index] > 0 else excess
                tolerance = constrained.norm_errors[term_index]
                if excess < 0:
                    tolerance += constrained.bound_norm_deviation(term_index)
                self.results.record_error(check, error, tolerance, "the norm differs from the radius")
        if use_cvxpy:
            self.check_unrefined_coef(constrained)
        if not constrained.has_finite_lams:
            return constrained, None

        penalized = self.solve_penalized(lams, use_cvxpy=use_cvxpy)
        if constrained.compute_relative_distance(penalized) is not None:
            self.compare_fits(check, constrained, penalized, "of the two forms")
        self._compare_objectives(check, constrained, penalized, "of the two fits")
        self._check_converse(constrained, penalized)
        return constrained, penalized

    def _check_converse(self, constrained: E, penalized: E) -> None:
        """Test that `penalized` solves the constrained form at its own norms."""
        parameters = constrained.fit.user_parameters
        radii = tuple(
            None if radius is None else norm for radius, norm in zip(parameters.radius, penalized.norms)
        )
        norms_differ = any(
            radius is not None and abs(radius - norm) > tolerance
            for radius, norm, tolerance in zip(radii, constrained.norms, penalized.norm_errors)
        )
        if norms_differ:
            constrained = self.solve_and_check(Hyperparameters(parameters.lam, radii))
        error = abs(penalized.compute_objective(parameters.lam) - constrained.optimal_value)
        tolerance = constrained.bound_objective_error(constrained.lams)
        tolerance += penalized.bound_objective_error(penalized.lams)
        tolerance += constrained.bound_linear_error(penalized)
        description = "the constrained objectives of the two fits differ"
        self.record_objective_error(
            Check.PENALIZED_SOLVES_CONSTRAINED, penalized, error, tolerance, description
        )

    def check_unrefined_duals(
        self, evaluated: E, dual_values: Sequence[float | None], excess: float, excess_error: float
    ) -> None:
        """Test the duality gap V(t) - min_b L(b, dual_value), which is 0 at an exact multiplier.

        `excess` is the error of the solver's objective. If it is large, its duals are not tested.
        """
        scale = max(evaluated.loss_scale, evaluated.compute_objective(evaluated.lams))
        if excess > SOLVER_OBJECTIVE_TOLERANCE * scale:
            self.results.notes.append(
                f"The solver's unrefined solution is inaccurate{self.results.location}."
            )
            return
        objective_tolerance = SOLVER_OBJECTIVE_TOLERANCE * scale + excess_error
        terms = evaluated.fit.terms
        bound_duals = [dual for term, dual in zip(terms, dual_values) if term.bounded]
        if not bound_duals or None in bound_duals:
            return
        duals = [
            max(dual or 0.0, 0.0) if term.bounded else term.lam for term, dual in zip(terms, dual_values)
        ]
        if np.inf in duals:  # a squared term at radius 0 has no finite multiplier
            return
        duality_gap = 0.0
        if any(abs(dual - lam) > SOLVER_DUAL_TOLERANCE * lam for dual, lam in zip(duals, evaluated.lams)):
            try:
                minimizer = self.solve_with_warm_start(self.make_penalized(duals), evaluated)
            except InputError:  # at a multiplier that is slightly too small, there may be no minimizer
                return
            constant = sum(dual * term.radius for dual, term in zip(duals, terms) if term.bounded)
            duality_gap = evaluated.optimal_value - (minimizer.optimal_value - constant)
            objective_tolerance += minimizer.bound_objective_error(duals)
        self.record_duality_gap(duality_gap, DUALITY_GAP_FACTOR * objective_tolerance)

    def record_duality_gap(self, duality_gap: float, tolerance: float) -> None:
        """Record the amount by which the dual objective at the solver's own duals is below V."""
        description = "the dual objective at dual_value is below V"
        self.results.record_error(Check.UNREFINED_DUAL, duality_gap, tolerance, description)

    def check_value_derivative(
        self, evaluated: E, term_index: int, min_radius: float, radius_range: float
    ) -> float | None:
        """Test (V(t) - V(t + h)) / h <= lam <= (V(t - h) - V(t)) / h, which follows from convexity.

        Return the mean of the finite differences. At `min_radius` there is only the forward one.
        """
        if not evaluated.has_finite_lams:
            return None
        term = evaluated.fit.terms[term_index]
        step = self.accuracy.step * (term.radius - min_radius or radius_range)
        directions = (1, -1) if term.radius > min_radius else (1,)
        scale = term.lam or np.inf
        differences = []
        for direction, endpoint in zip(directions, term.lam_interval):
            radius = term.radius + direction * step
            parameters = evaluated.fit.user_parameters.replace_term(term_index, radius=radius)
            if term.radius > min_radius:
                neighbor = self.solve_with_warm_start(parameters, evaluated)
            else:  # every row is active here, and dependent ones would be released one at a time
                neighbor = self.evaluate_fit(self.model.solve(lam=parameters.lam, radius=parameters.radius))
            # Adding 0.0 turns -0.0 into 0.0.
            difference = direction * (evaluated.optimal_value - neighbor.optimal_value) / step + 0.0
            differences.append(difference)
            tolerance = (evaluated.bound_value_error() + neighbor.bound_value_error()) / step
            tolerance += self.accuracy.lam * term.lam
            error = direction * (difference - term.lam)
            description = "lam is outside the finite differences of -V"
            self.results.record_error(Check.VALUE_DERIVATIVE, error, tolerance, description, scale)
            if endpoint != term.lam:
                error = direction * (difference - endpoint)
                description = "lam_interval is outside the finite differences of -V"
                self.results.record_error(Check.LAM_INTERVAL, error, tolerance, description, scale)
        return sum(differences) / len(differences)

    def check_lam_interval(self, evaluated: E, term_index: int) -> None:
        """Test that `lam_interval` contains lam, and that each finite endpoint is a multiplier."""
        check = Check.LAM_INTERVAL
        term = evaluated.fit.terms[term_index]
        parameters = evaluated.fit.user_parameters
        lower, upper = term.lam_interval
        message = f"lam = {term.lam:g} is outside [{lower:g}, {upper:g}]"
        self.results.record_condition(check, lower <= term.lam <= upper, message)
        if evaluated.fit.exact and all(radius is None for radius in parameters.radius[:term_index]):
            message = f"lam = {term.lam:g} exceeds the minimum multiplier {lower:g}"
            self.results.record_condition(check, term.lam <= lower * (1 + self.accuracy.multiplier), message)
        if self.has_unique_multiplier and term.radius > 0:
            message = f"the multiplier must be unique, but lam_interval is [{lower:g}, {upper:g}]"
            self.results.record_condition(check, lower == upper, message)
        for endpoint in {lower, upper} - {term.lam, np.inf}:
            lam = endpoint + self.accuracy.inset * (term.lam - endpoint)
            penalized = self.solve_and_check(parameters.replace_term(term_index, lam=lam))
            self.compare_fits(check, evaluated, penalized, f"at lam = {endpoint:g}")

    def check_radius_interval(self, constrained: E, penalized: E, term_index: int) -> None:
        """Test that `radius_interval` has the norms of both fits, and that its ends have the same lam."""
        interval = self.get_radius_interval(constrained, term_index)
        if interval is None or constrained.lams[term_index] == 0:
            return
        check = Check.RADIUS_INTERVAL
        lower, upper = interval
        norm = constrained.norms[term_index]
        tolerance = constrained.norm_errors[term_index] + self.accuracy.norm * abs(norm)
        tolerance += constrained.bound_norm_deviation(term_index)
        for evaluated in constrained, penalized:
            error = max(lower - evaluated.norms[term_index], evaluated.norms[term_index] - upper)
            description = "the norm of a minimizer is outside radius_interval"
            self.results.record_error(
                check, error, tolerance + evaluated.norm_errors[term_index], description
            )
        for endpoint in interval:
            if tolerance < abs(endpoint - norm) < np.inf:
                radius = endpoint + self.accuracy.inset * (norm - endpoint)
                parameters = constrained.fit.user_parameters.replace_term(term_index, radius=radius)
                neighbor = self.solve_with_warm_start(parameters, constrained)
                context = f"at the radii {norm:g} and {endpoint:g}"
                self._compare_objectives(check, neighbor, penalized, context)
                error = abs(neighbor.norms[term_index] - radius)
                self.results.record_error(check, error, tolerance, "an endpoint of radius_interval is slack")

    def check_monotonicity(self, fits: Sequence[E], term_index: int) -> None:
        """Test that the term's norm is nonincreasing in its lam over `fits`."""
        sorted_fits = sorted(fits, key=lambda evaluated: evaluated.lams[term_index])
        for first, second in pairwise(sorted_fits):
            first_lam = first.lams[term_index]
            second_lam = second.lams[term_index]
            if second_lam <= first_lam * (1 + self.accuracy.lam):
                continue
            norm = first.norms[term_index]
            tolerance = (
                first.norm_errors[term_index]
                + second.norm_errors[term_index]
                + self.accuracy.norm * abs(norm)
            )
            tolerance += first.bound_linear_error(second) / (second_lam - first_lam)
            increase = second.norms[term_index] - norm
            description = "the norm increases with lam"
            self.results.record_error(
                Check.MONOTONICITY, increase, tolerance, description, abs(norm) or np.inf
            )


def _collapse_interval(interval: tuple[float, float], value: float, min_width: float) -> tuple[float, float]:
    """Return `interval`, or the point `value` if the interval is within the error of an inexact fit."""
    return (value, value) if interval[1] <= interval[0] + min_width else interval
