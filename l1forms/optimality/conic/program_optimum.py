"""The `Optimum` of a cone program: its norms, its intervals of lam and of the radius, and its uniqueness."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NoReturn

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.optimality.conic import attainment, solution_sets
from l1forms.optimality.conic.extrapolation import LIMIT_TOLERANCE, estimate_one_sided_limits
from l1forms.optimality.conic.interior_point import UnboundedError
from l1forms.optimality.conic.program import Point, Quadratic
from l1forms.optimality.conic.refinement import NULL_COMPONENT_TOLERANCE, make_probe_vector
from l1forms.optimality.conic.solver import ConicSolution
from l1forms.optimality.optimum import Optimum
from l1forms.problem.problem import ConvexProblem, Hyperparameters
from l1forms.utils.typing import Array

if TYPE_CHECKING:
    from l1forms.optimality.conic.program_route import ProgramRoute

EXACT_VALUE_TOLERANCE = 1e-13  # relative, in comparing two values of a term or of the objective
CONIC_VALUE_TOLERANCE = 1e-8
MIN_EXACT_INTERVAL_WIDTH = 1e-10  # relative; a narrower interval cannot be told from a point
MIN_CONIC_INTERVAL_WIDTH = 1e-3
INEXACT = "This model needs cones that are not polyhedral, so fit.exact is False"


@dataclass(frozen=True, eq=False)
class ProgramOptimum(Optimum):
    """A certified solution of a `ProgramRoute`. A subclass evaluates the loss and the terms."""

    route: ProgramRoute
    hyperparameters: Hyperparameters
    solution: ConicSolution

    def __post_init__(self) -> None:
        solution = self.solution
        solver = "active set" if solution.dual_values is None and self.is_exact else "clarabel"
        vars(self).update(certificate=solution.certificate, dual_values=solution.dual_values, solver=solver)

    @property
    def is_exact(self) -> bool:
        return self.solution.program.is_polyhedral

    @property
    def primary_values(self) -> Array:
        return self.solution.point.x[: self.route.solver.parametric.primary_count]

    def get_lam(self, term_index: int) -> float:
        return self.solution.lam[term_index]

    @abstractmethod
    def evaluate_term(self, term_index: int, x: Array) -> float:
        """Return a term at the variables `x` of the program. It is not finite outside the term's domain."""

    def compute_norm(self, term_index: int) -> float:
        solution = self.solution
        function = partial(self.evaluate_term, term_index)
        value = function(solution.point.x)
        if self.is_exact or solution.lam[term_index]:
            return self.replace_undefined(value, term_index)
        # With lam = 0 the term's rows only restrict x to its domain, and its block does not give its value.
        duals = solution.scaled_point.z[self.route.solver.parametric.term_rows[term_index]]
        if np.isfinite(value) and np.abs(duals).max(initial=0) <= solution_sets.NEGLIGIBLE_CONIC_DUAL:
            return value
        limit = attainment.compute_boundary_limit(function, solution)
        radius = self.hyperparameters.radius[term_index]
        return limit if radius is None else float(np.fmin(limit, radius))

    def replace_undefined(self, value: float, term_index: int | None) -> float:
        """Return the `value` of a term or, for None, of the loss. If it is not finite, return its block's.

        An inexact solution can be outside the domain of a function by the solver's tolerance.
        """
        if np.isfinite(value):
            return value
        parametric = self.route.solver.parametric
        function = parametric.loss if term_index is None else parametric.terms[term_index]
        return function.compute_value(self.solution.point.x)

    def compute_lam_interval(self, term_index: int) -> tuple[float, float]:
        lam = self.get_lam(term_index)
        radius = self.hyperparameters.radius[term_index]
        radius = self.compute_norm(term_index) if radius is None else radius
        constrained = self.hyperparameters.replace_term(term_index, radius=radius)
        if lam == np.inf:
            return lam, lam
        if not self.is_exact:
            return self._estimate_lam_interval(constrained, term_index)
        solution = self.solution
        if constrained != self.hyperparameters:
            solution = self.route.find_solution(
                constrained, self._start_constrained(constrained), break_ties=False
            )
        row_index = self.route.solver.parametric.get_radius_rows(constrained)[term_index]
        ends = [_find_extreme_dual(solution, row_index, sign) for sign in (1.0, -1.0)]
        return _enclose(lam, ends, MIN_EXACT_INTERVAL_WIDTH)

    def compute_radius_interval(self, term_index: int) -> tuple[float, float]:
        lam = self.get_lam(term_index)
        norm = self.compute_norm(term_index)
        if not 0 < lam < np.inf or self.route.solver.is_strictly_convex:
            return norm, norm
        if not self.is_exact:
            return self._estimate_radius_interval(term_index)
        solution = self.solution
        if self.hyperparameters.radius[term_index] is not None:
            solution = self.route.find_solution(
                self.hyperparameters.replace_term(term_index, lam=lam), solution
            )
        ends = [self.find_extreme_norm(solution, term_index, sign) for sign in (1.0, -1.0)]
        return _enclose(norm, ends, MIN_EXACT_INTERVAL_WIDTH)

    def find_extreme_norm(self, solution: ConicSolution, term_index: int, sign: float) -> float:
        """Minimize `sign` times a term over the minimizers of `solution`. For -1 its lam must be positive."""
        term = self.route.solver.parametric.terms[term_index]
        point = solution.scaled_point
        if solution.lam[term_index]:  # the rounding error of lam leaves duals that should be 0
            point = Point(point.x, np.where(np.abs(point.z) > solution_sets.ZERO_TOLERANCE, point.z, 0.0))
        primal_set = solution_sets.build_primal_set(solution.scaled_program, point)
        if not solution_sets.find_free_variables(primal_set)[: len(self.primary_values)].any():
            return self.compute_norm(term_index)
        objective = solution.scaling.scale_increment(term, solution.point.x)
        if sign < 0:  # the quadratic part is constant on the set
            objective = Quadratic(primal_set.P, -objective.c)
        try:
            _, step = solution_sets.minimize_over_set(primal_set, objective)
        except UnboundedError:
            return -sign * np.inf
        x = solution.point.x + step.x * solution.scaling.columns
        value = term.compute_value(x)
        return value if abs(value) > EXACT_VALUE_TOLERANCE * term.compute_magnitude(solution.point.x) else 0.0

    def _start_constrained(self, constrained: Hyperparameters) -> ConicSolution:
        """Return this solution as a warm start for the same point with more radii."""
        parametric = self.route.solver.parametric
        multipliers = [self.get_lam(index) for index in parametric.get_radius_rows(constrained)]
        z = np.append(self.solution.point.z[: len(parametric.rows.b)], np.nan_to_num(multipliers, posinf=0))
        return replace(self.solution, point=Point(self.solution.point.x, z))

    def _estimate_lam_interval(self, constrained: Hyperparameters, term_index: int) -> tuple[float, float]:
        """Return the one-sided limits of the multiplier at this radius."""
        route = self.route
        lam = self.get_lam(term_index)
        radius = constrained.radius[term_index] or 0.0
        minimum = route.find_minimum_radius(term_index)
        magnitude = route.solver.parametric.terms[term_index].compute_magnitude(self.solution.scaling.columns)
        if radius - minimum.value <= CONIC_VALUE_TOLERANCE * magnitude:
            return min(lam, route.compute_lam_max(constrained, term_index)), np.inf
        span = min(radius - minimum.value, magnitude)

        def compute_multiplier(step: float) -> float:
            shifted = constrained.replace_term(term_index, radius=radius + step * span)
            return route.find_solution(shifted, break_ties=False).lam[term_index]

        return _enclose(lam, estimate_one_sided_limits(compute_multiplier), MIN_CONIC_INTERVAL_WIDTH)

    def _estimate_radius_interval(self, term_index: int) -> tuple[float, float]:
        """Return the one-sided limits of the term's value at this lam."""

        def compute_norm(step: float) -> float:
            shifted = self.hyperparameters.replace_term(term_index, lam=self.get_lam(term_index) * (1 + step))
            return self.route.solve_problem(shifted).compute_norm(term_index)

        norm = self.compute_norm(term_index)
        lower, upper = estimate_one_sided_limits(compute_norm)
        term = self.route.solver.parametric.terms[term_index]
        if upper - lower <= LIMIT_TOLERANCE * term.compute_magnitude(self.solution.scaling.columns):
            return norm, norm
        return _enclose(norm, [lower, upper], MIN_CONIC_INTERVAL_WIDTH)

    def is_unique(self) -> bool:
        if self.route.solver.is_strictly_convex:
            return True
        if not self.is_exact:
            raise InputError(f"{INEXACT}, and uniqueness cannot be decided.")
        solution = self.solution
        primal_set = solution_sets.build_primal_set(solution.scaled_program, solution.scaled_point)
        is_free = solution_sets.find_free_variables(primal_set)
        is_free[len(self.primary_values) :] = False
        if not is_free.any():
            return True
        direction = is_free * make_probe_vector(len(is_free))
        identity = sp.diags_array(is_free.astype(float), format="csr")
        for sign in 1.0, -1.0:  # the projections of two opposite points on the set
            _, step = solution_sets.minimize_over_set(primal_set, Quadratic(identity, sign * direction))
            if np.abs(step.x[is_free]).max() > NULL_COMPONENT_TOLERANCE:
                return False
        return True

    def get_face_solution(self) -> NoReturn:
        raise InputError(
            "This feature requires a least-squares face, which a model with a general convex loss or term "
            "does not have. Use a smooth loss with L1, GroupL2 or SquaredL2 terms."
        )

    def refit_on_face(self) -> tuple[ConvexProblem, Optimum]:
        self.get_face_solution()


def _find_extreme_dual(solution: ConicSolution, row_index: int, sign: float) -> float:
    try:
        point = solution_sets.minimize_dual(solution.scaled_program, solution.scaled_point, [row_index], sign)
    except UnboundedError:
        return np.inf
    dual = float(solution.scaling.unscale_point(point).z[row_index])
    return dual if dual > EXACT_VALUE_TOLERANCE * solution.point.z[row_index] else 0.0


def _enclose(value: float, ends: Sequence[float], tolerance: float) -> tuple[float, float]:
    """Return the interval between `ends`. An end within a relative `tolerance` of `value` becomes it."""
    margin = tolerance * abs(value)
    lower, upper = ends
    return (lower if lower < value - margin else value), (upper if upper > value + margin else value)
