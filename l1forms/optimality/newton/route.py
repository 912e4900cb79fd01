"""The route of a smooth loss with structured penalties, and its certified minimizer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.certificate import Certificate
from l1forms.optimality.limit import has_unattained_min_radius
from l1forms.optimality.newton.compression import build_model
from l1forms.optimality.newton.iteration import NewtonIteration, NewtonResult
from l1forms.optimality.newton.objective import SmoothObjective
from l1forms.optimality.newton.quadratic import MIN_DAMPING
from l1forms.optimality.newton.separation import SeparationError
from l1forms.optimality.newton.steps import NewtonSteps
from l1forms.optimality.optimum import Optimum, Route
from l1forms.optimality.pipeline import Solution, check_feasibility, compute_min_norm, compute_min_radius
from l1forms.optimality.refit import build_face_constraints, refit_on_face
from l1forms.optimality.tie_breaking import move_to_minimizer
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.problem import Candidate, ConvexProblem, Hyperparameters, Problem
from l1forms.problem.smooth_losses import Huber, SmoothLoss
from l1forms.solvers.registry import validate_solver_name
from l1forms.utils.typing import Array

MAX_KNOT_ROWS = 200  # of a Huber model whose path is exact; it has a knot for most rows
MAX_KNOT_COLUMNS = 50
MAX_FACE_DRIFT = 2e-7  # the relative error of a Hessian that gives df to six digits


def accepts_problem(problem: ConvexProblem) -> bool:
    """Return whether the loss is smooth, and every penalty structured."""
    is_structured = all(isinstance(penalty, StructuredPenalty) for penalty in problem.penalties)
    return is_structured and isinstance(problem.loss, SmoothLoss)


@dataclass(frozen=True, eq=False)
class NewtonOptimum(Optimum):
    """A minimizer of a smooth loss. `result.solution` is that of the loss's quadratic model there."""

    problem: ConvexProblem
    objective: SmoothObjective
    result: NewtonResult

    @property
    def hyperparameters(self) -> Hyperparameters:  # type: ignore[override]
        return self.result.solution.hyperparameters

    @property
    def certificate(self) -> Certificate:  # type: ignore[override]
        return self.result.solution.certificate

    @property
    def solver(self) -> str:  # type: ignore[override]
        return self.result.solution.solver

    @property
    def dual_values(self) -> Sequence[float | None] | None:  # type: ignore[override]
        return self.result.solution.dual_values

    @property
    def coef(self) -> Array:
        return self.result.solution.coef

    @property
    def center(self) -> float:
        return self.objective.center_origin + self.result.center

    def get_lam(self, term_index: int) -> float:
        return self.result.solution.get_lam(term_index)

    def compute_loss(self) -> float:
        objective = self.objective
        return objective.compute_value(objective.compute_predictor(self.coef, self.result.center))

    def compute_norm(self, term_index: int) -> float:
        return self.result.solution.compute_norm(term_index)

    def find_zero_groups(self, term_index: int) -> Array:
        return self.result.solution.find_zero_groups(term_index)

    def compute_lam_interval(self, term_index: int) -> tuple[float, float]:
        return self.result.solution.compute_lam_interval(term_index)

    @property
    def has_flat_loss(self) -> bool:
        return self.result.minimizer_set is not None

    @property
    def has_unique_center(self) -> bool:
        return self.result.has_unique_center

    def move_to_minimizer(self, hyperparameters: Hyperparameters, coef: Array) -> NewtonOptimum:
        result = self.result
        iteration = NewtonRoute(self.problem).make_iteration(hyperparameters, "auto")
        solution = replace(result.solution, hyperparameters=hyperparameters, is_provably_unique=False)
        minimizer_set = result.minimizer_set and replace(
            result.minimizer_set, hyperparameters=hyperparameters, is_provably_unique=False
        )
        point = self.objective.evaluate_point(self.coef, result.center)
        iterate = move_to_minimizer(solution.build_face(), coef).iterate
        relaxed = result._replace(solution=solution, minimizer_set=minimizer_set)
        return replace(self, result=iteration.certify_minimizer(relaxed, point, iterate))

    def get_minimizer_set(self) -> Solution:
        return self.result.minimizer_set or self.result.solution

    def get_face_solution(self) -> Solution:
        return self._face_solution

    @cached_property
    def _face_solution(self) -> Solution:
        """The solution with the Hessian of the minimizer. Only a curved term needs more than its rank."""
        solution = self.result.solution
        if self.result.drift <= MAX_FACE_DRIFT or not any(
            term.is_curved for term in solution.problem.penalties
        ):
            return solution
        objective = self.objective
        point = objective.evaluate_point(self.coef, self.result.center)
        model = build_model(objective, point, MIN_DAMPING)
        return replace(solution, problem=replace(solution.problem, quadratic=model.quadratic))

    def refit_on_face(self) -> tuple[ConvexProblem, NewtonOptimum]:
        face_solution = self.result.solution
        problem = replace(self.problem, penalties=(), constraints=build_face_constraints(face_solution))

        objective = self.objective
        iteration = _RefitIteration(objective, NewtonRoute(problem).structure, face_solution)
        steps = NewtonSteps(objective, objective.evaluate_point(self.coef, self.result.center))
        return problem, NewtonOptimum(problem, objective, iteration.run(steps))


class _RefitIteration(NewtonIteration):
    """The solve on the face of `face_solution`, whose terms select one of several minimizers."""

    def __init__(self, objective: SmoothObjective, structure: Problem, face_solution: Solution) -> None:
        super().__init__(objective, structure, Hyperparameters((), ()), "auto")
        self.face_solution = face_solution
        self.candidate = Candidate(face_solution.coef, [])

    def solve_model(self, problem: Problem, coef: Array) -> Solution:
        solution = self.face_solution
        with_terms = replace(solution.problem, quadratic=problem.quadratic)
        return refit_on_face(
            replace(solution, problem=with_terms, iterate=replace(solution.iterate, coef=coef))
        )


@dataclass(frozen=True, eq=False)
class NewtonRoute(Route):
    """The proximal Newton method around the least-squares solvers."""

    problem: ConvexProblem

    @cached_property
    def objective(self) -> SmoothObjective:
        return SmoothObjective.from_problem(self.problem)

    @cached_property
    def structure(self) -> Problem:
        """The terms and constraints as a least-squares problem, whose loss each step replaces."""
        problem = self.problem
        penalties = cast(tuple[StructuredPenalty, ...], problem.penalties)
        return Problem(
            problem.quadratic,
            penalties,
            problem.constraints,
            name_columns=problem.name_columns,
            breaks_ties=problem.breaks_ties,
        )

    def make_iteration(self, hyperparameters: Hyperparameters, solver: str) -> NewtonIteration:
        return NewtonIteration(self.objective, self.structure, hyperparameters, solver)

    def solve_problem(
        self, hyperparameters: Hyperparameters, solver: str = "auto", warm_start: Optimum | None = None
    ) -> NewtonOptimum:
        solver = validate_solver_name(solver)
        if isinstance(warm_start, NewtonOptimum):
            with suppress(SolveError):  # a warm start must not fail where a separate solve succeeds
                result = self.make_iteration(hyperparameters, solver).run_from_result(warm_start.result)
                return NewtonOptimum(self.problem, self.objective, result)
        steps = NewtonSteps(self.objective, self.objective.make_initial_point())
        result = self.make_iteration(hyperparameters, solver).run(steps)
        return NewtonOptimum(self.problem, self.objective, result)

    def compute_lam_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        check_feasibility(self.structure, hyperparameters)
        with suppress(SeparationError):  # the solve below then decides
            if has_unattained_min_radius(
                self.structure,
                hyperparameters,
                term_index,
                lambda constraints: NewtonRoute(replace(self.problem, constraints=constraints)),
            ):
                return np.inf
        min_radius = compute_min_radius(self.structure, hyperparameters, term_index)
        return self.solve_problem(hyperparameters.replace_term(term_index, radius=min_radius)).get_lam(
            term_index
        )

    def trace_knots(
        self, hyperparameters: Hyperparameters, term_index: int, lam_min: float
    ) -> list[Optimum] | None:
        """Huber's loss is piecewise quadratic, so the general route finds the knots of a small model."""
        design = self.problem.design
        if (
            not isinstance(self.problem.loss, Huber)
            or design.n > MAX_KNOT_ROWS
            or design.p > MAX_KNOT_COLUMNS
        ):
            return None
        from l1forms.optimality.conic.route import ConicRoute  # loads CVXPY

        return ConicRoute(self.problem).trace_knots(hyperparameters, term_index, lam_min)

    def compute_radius_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        try:
            optimum = self.solve_problem(hyperparameters.replace_term(term_index, lam=0.0))
        except SeparationError:
            bounded = self.make_iteration(hyperparameters.replace_term(term_index, lam=1.0), "auto")
            bounded.check_minimizer_exists()
            return np.inf
        return compute_min_norm(optimum.get_minimizer_set(), term_index)
