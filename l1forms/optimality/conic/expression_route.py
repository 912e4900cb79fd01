"""The general route for a problem of users' own CVXPY expressions."""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.optimality.conic.program import compile_block
from l1forms.optimality.conic.program_optimum import ProgramOptimum
from l1forms.optimality.conic.program_route import CompiledBlocks, ProgramRoute
from l1forms.optimality.conic.scaling import estimate_magnitudes
from l1forms.optimality.conic.solver import ConicSolution
from l1forms.problem.expression_problem import NO_ROWS, ExpressionProblem
from l1forms.problem.expressions import evaluate_expression
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array


class ExpressionRoute(ProgramRoute):
    """The primary variables are the free entries of the user's variables."""

    def __init__(self, problem: ExpressionProblem) -> None:
        self.problem = problem

    def __reduce__(self) -> tuple[Any, ...]:
        return ExpressionRoute, (self.problem,)

    def build_optimum(self, hyperparameters: Hyperparameters, solution: ConicSolution) -> ExpressionOptimum:
        return ExpressionOptimum(self, hyperparameters, solution)

    def compile_blocks(self) -> CompiledBlocks:
        problem = self.problem
        x = cp.Variable(problem.design.p)
        loss = compile_block(problem.loss.build_expression(problem.quadratic.y, x, None, 1.0), x)
        terms = [compile_block(penalty.build_expression(x), x) for penalty in problem.penalties]
        constraints = (
            [compile_block(0.0, x, problem.build_constraints(x))] if problem.expression_constraints else []
        )
        magnitudes = estimate_magnitudes([loss, *constraints], x.size)
        return CompiledBlocks(loss, terms, constraints, magnitudes, (), [sp.eye_array(x.size)])


@dataclass(frozen=True, eq=False)
class ExpressionOptimum(ProgramOptimum):
    """A certified minimizer of an `ExpressionProblem`."""

    route: ExpressionRoute

    @property
    def coef(self) -> Array:
        return self.solution.point.x[: self.route.problem.design.p]

    @property
    def center(self) -> float:
        return 0.0

    def compute_loss(self) -> float:
        loss = self.route.problem.loss
        value = evaluate_expression(loss.expression, [(loss.argument, self.coef)])
        return self.replace_undefined(value, None)

    def evaluate_term(self, term_index: int, x: Array) -> float:
        return self.route.problem.penalties[term_index].compute_value(x[: len(self.coef)])

    def find_zero_groups(self, term_index: int) -> Array:
        raise InputError("A penalty from from_cvxpy has no rows D b. Read fit.get_value(variable) == 0.")

    def compute_df(self) -> float:
        raise InputError(NO_ROWS)
