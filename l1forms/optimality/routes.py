"""The choice of a `Route` for a problem, and the route of least squares with structured penalties."""

import math
from dataclasses import dataclass, replace

from l1forms.optimality import limit
from l1forms.optimality.newton import route as newton
from l1forms.optimality.optimum import Optimum, Route
from l1forms.optimality.pipeline import compute_radius_max, solve_at_min_radius, solve_problem
from l1forms.optimality.sums.route import SumRoute
from l1forms.optimality.warm_start import solve_with_warm_start
from l1forms.problem.losses import SquaredLoss
from l1forms.problem.penalty_sum import has_structured_sums
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem
from l1forms.problem.smooth_losses import SmoothLoss


def select_route(problem: ConvexProblem) -> Route:
    """Return the most specific route that accepts `problem`."""
    if isinstance(problem, Problem):
        return LeastSquaresRoute(problem)
    if has_structured_sums(problem.penalties) and isinstance(problem.loss, SquaredLoss | SmoothLoss):
        return SumRoute(problem, select_route)
    if newton.accepts_problem(problem):
        return newton.NewtonRoute(problem)
    from l1forms.optimality.conic.expression_route import ExpressionRoute  # these load CVXPY
    from l1forms.optimality.conic.route import ConicRoute
    from l1forms.problem.expression_problem import ExpressionProblem

    return ExpressionRoute(problem) if isinstance(problem, ExpressionProblem) else ConicRoute(problem)


@dataclass(frozen=True)
class LeastSquaresRoute(Route):
    """A structured solver or CVXPY, followed by the active-set refinement on the face of D b."""

    problem: Problem

    def solve_problem(
        self, hyperparameters: Hyperparameters, solver: str = "auto", warm_start: Optimum | None = None
    ) -> Optimum:
        if warm_start is None:
            return solve_problem(self.problem, hyperparameters, solver)
        candidate = warm_start.get_face_solution().iterate.to_candidate()
        if solver == "auto":
            return solve_with_warm_start(self.problem, hyperparameters, candidate)
        return solve_problem(self.problem, hyperparameters, solver, candidate)

    def has_unattained_min_radius(self, hyperparameters: Hyperparameters, term_index: int) -> bool:
        """Return whether the constraints keep a term positive, and no finite lam gives its minimum."""
        return limit.has_unattained_min_radius(
            self.problem,
            hyperparameters,
            term_index,
            lambda constraints: LeastSquaresRoute(replace(self.problem, constraints=constraints)),
        )

    def compute_lam_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        if self.has_unattained_min_radius(hyperparameters, term_index):
            return math.inf
        return solve_at_min_radius(self.problem, hyperparameters, term_index).get_lam(term_index)

    def compute_radius_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        return compute_radius_max(self.problem, hyperparameters, term_index)
