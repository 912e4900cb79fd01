"""The general route for a `ConvexProblem`: any loss and penalties that have CVXPY expressions.

The primary variables are the canonical coefficients, followed by an intercept if the loss needs one. The
squared loss of a dense X is minimized over the intercept and compressed to p rows, so its cost does not grow
with the number of observations.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cvxpy as cp
import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import lapack

from l1forms.errors import InputError
from l1forms.linalg.nested_differences import get_trend_spacings
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.optimality.conic.degrees_of_freedom import compute_face_df
from l1forms.optimality.conic.program import (
    Block,
    ConeKind,
    Cones,
    ParametricProgram,
    SparseRows,
    compile_block,
    compose_block,
    stack_rows,
)
from l1forms.optimality.conic.program_optimum import INEXACT, ProgramOptimum
from l1forms.optimality.conic.program_route import CompiledBlocks, ProgramRoute
from l1forms.optimality.conic.signal import MIN_POINT_COUNT, SignalSolver
from l1forms.optimality.conic.solution_sets import TIGHT_TOLERANCE
from l1forms.optimality.conic.solver import ConicSolution, ConicSolver
from l1forms.optimality.newton.objective import SmoothObjective
from l1forms.optimality.newton.separation import (
    SeparationError,
    find_separating_direction,
    make_separation_error,
)
from l1forms.optimality.optimum import Optimum
from l1forms.problem.constraints import stack_constraints
from l1forms.problem.convex_functions import Quantile
from l1forms.problem.design import IdentityDesign
from l1forms.problem.least_squares import MAX_DENSE_FACE_DIMENSION
from l1forms.problem.losses import SquaredLoss
from l1forms.problem.penalties import Penalty, StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.problem import ConvexProblem, Hyperparameters
from l1forms.problem.smooth_losses import SmoothLoss
from l1forms.solvers.registry import validate_solver_name
from l1forms.utils.typing import Array, Matrix

MIN_GRAM_RECIPROCAL_CONDITION = 1e-5  # below it, the Gram matrix would lose too many digits
MAX_DENSE_ENTRIES = 5_000_000  # of a sparse X that is compressed like a dense one
RANK_TOLERANCE = 1e-13  # of a pivot, for columns of norm 1
RESIDUAL_PROBE_STEP = 0.01  # in units of the spread of y


class ConicRoute(ProgramRoute):
    """Clarabel on the compiled problem, followed by the active-set refinement if that is polyhedral."""

    def __init__(self, problem: ConvexProblem, allows_signal_solver: bool = True) -> None:
        self.problem = problem
        self._is_long_signal = (
            allows_signal_solver
            and isinstance(problem.design, IdentityDesign)
            and problem.design.p >= MIN_POINT_COUNT
        )
        self._bounding_terms: set[tuple[int, ...]] = set()  # the sets of terms with which a minimizer exists

    def __reduce__(self) -> tuple[Any, ...]:
        return ConicRoute, (self.problem,)

    def build_optimum(self, hyperparameters: Hyperparameters, solution: ConicSolution) -> ConicOptimum:
        return ConicOptimum(self, hyperparameters, solution)

    @cached_property
    def solver(self) -> ConicSolver:
        problem = self.problem
        if not self._is_long_signal:
            return super().solver
        loss, terms, constraints, magnitudes, term_matrices, tie_matrices, is_strictly_convex = self.blocks
        parametric = ParametricProgram(len(magnitudes), loss, terms, constraints)
        spacings = get_trend_spacings(penalty.operator for penalty in problem.penalties)
        return SignalSolver(
            parametric, magnitudes, term_matrices, tie_matrices, is_strictly_convex, spacings=spacings
        )

    @cached_property
    def _clarabel_route(self) -> ConicRoute:
        return ConicRoute(self.problem, allows_signal_solver=False)

    def solve_problem(
        self, hyperparameters: Hyperparameters, solver: str = "auto", warm_start: Optimum | None = None
    ) -> ProgramOptimum:
        if self._is_long_signal and validate_solver_name(solver) == "clarabel":
            return self._clarabel_route.solve_problem(hyperparameters, solver)
        self._check_minimizer_exists(hyperparameters)
        return super().solve_problem(hyperparameters, solver, warm_start)

    def compute_radius_max(self, hyperparameters: Hyperparameters, term_index: int) -> float:
        try:
            self._check_minimizer_exists(hyperparameters.replace_term(term_index, lam=0.0))
        except SeparationError:
            self._check_minimizer_exists(hyperparameters.replace_term(term_index, lam=1.0))
            return np.inf
        return super().compute_radius_max(hyperparameters, term_index)

    def _check_minimizer_exists(self, hyperparameters: Hyperparameters) -> None:
        """Raise SeparationError if a likelihood decreases forever in the null space of the terms' D.

        Clarabel would stop at a large finite point, where the gradient is below its tolerance.
        """
        problem = self.problem
        term_indices = tuple(index for index, lam in enumerate(hyperparameters.lam) if lam != 0)
        if not isinstance(problem.loss, SmoothLoss) or term_indices in self._bounding_terms:
            return
        objective = SmoothObjective.from_problem(problem)
        direction = find_separating_direction(problem, objective, term_indices)
        if direction is not None:
            raise make_separation_error(problem, objective, direction, 0 in hyperparameters.lam)
        self._bounding_terms.add(term_indices)

    @cached_property
    def is_compressed(self) -> bool:
        """Whether the loss is squared and minimized over the intercept, which is then not a variable."""
        design = self.problem.design
        is_small = design.p <= MAX_DENSE_FACE_DIMENSION and design.n * design.p <= MAX_DENSE_ENTRIES
        can_center = (
            not design.is_sparse or not design.has_intercept or (is_small and design.n > 2 * design.p)
        )
        return isinstance(self.problem.loss, SquaredLoss) and can_center

    @cached_property
    def response(self) -> tuple[Array, Array]:
        """The y and the offset of the loss."""
        problem = self.problem
        zeros = np.zeros(problem.design.n)
        if problem.y is None or isinstance(problem.loss, SquaredLoss):
            return problem.quadratic.y + problem.quadratic.y_mean, zeros
        return problem.y, zeros if problem.offset is None else problem.offset

    @cached_property
    def predictor_range(self) -> tuple[float, float]:
        """The origin of the intercept variable, and the typical size of X b.

        They are the location and spread of y if the loss is least at eta = y, and otherwise 0 and 1.
        """
        problem = self.problem
        design = problem.design
        if isinstance(problem.loss, SquaredLoss):
            return problem.quadratic.y_mean, problem.quadratic.y_norm / np.sqrt(design.weight_sum) or 1.0
        is_observed = design.explicit_weights > 0
        y, offset = (values[is_observed] for values in self.response)
        origin = float(np.median(y - offset)) if design.has_intercept else 0.0
        deviations = np.abs(y - offset - origin)
        spread = float(np.median(deviations[deviations > 0])) if deviations.any() else 1.0
        with np.errstate(all="ignore"):
            steps = RESIDUAL_PROBE_STEP * spread * np.array([0, -1, 1])
            losses = np.array([problem.loss.compute_values(y, y + step) for step in steps])
        is_residual_loss = np.isfinite(losses[0]).all() and not (losses[1:] < losses[0]).any()
        return (origin, spread) if is_residual_loss else (0.0, 1.0)

    def compile_blocks(self) -> CompiledBlocks:
        problem = self.problem
        design = problem.design
        has_intercept = design.has_intercept and not self.is_compressed
        variable = cp.Variable(design.p + has_intercept)
        b = variable[: design.p] if has_intercept else variable
        magnitudes = self.predictor_range[1] / np.append(self._estimate_entry_sizes(), [1.0] * has_intercept)

        is_strictly_convex = False
        if self.is_compressed:
            loss, is_strictly_convex = _compress_squared_loss(problem)
        else:
            loss = self._compile_loss()
        terms = [compile_block(_build_penalty(penalty, b), variable) for penalty in problem.penalties]
        constraints = []
        if problem.constraints is not None:
            rows = problem.constraints.build_constraints(_multiply(problem.constraints.operator, b))
            constraints.append(compile_block(0.0, variable, [entry.constraint for entry in rows]))

        term_matrices = (
            [] if is_strictly_convex else [penalty.operator.matrix for penalty in problem.penalties]
        )
        tie_matrices = [sp.eye_array(design.p)]
        if has_intercept:
            tie_matrices.append(sp.eye_array(1, design.p + 1, k=design.p))
        return CompiledBlocks(
            loss, terms, constraints, magnitudes, term_matrices, tie_matrices, is_strictly_convex
        )

    def _estimate_entry_sizes(self) -> Array:
        """Return each column's root mean square: over its nonzero entries, if each row has its own loss."""
        design = self.problem.design
        weight_sums = design.weight_sum
        if sp.issparse(design.matrix) and not self.is_compressed:
            weight_sums = design.explicit_weights @ (design.matrix != 0)
        sizes = design.column_norms / np.sqrt(np.where(weight_sums, weight_sums, 1.0))
        return np.where(sizes > 0, sizes, sizes.max() or 1 / np.sqrt(design.weight_sum))

    def _compile_loss(self) -> Block:
        """Return the loss of the rows that have a positive weight, in b and the intercept."""
        design = self.problem.design
        rows = np.flatnonzero(design.explicit_weights)
        y, offset = self.response
        shift = offset[rows] + self.predictor_range[0]
        loss = self.problem.loss
        if isinstance(loss, Quantile):
            block = _build_quantile_block(loss.level, y[rows] - shift, design.explicit_weights[rows])
        else:
            product = cp.Variable(len(rows))
            weights = None if design.weights is None else design.weights[rows]
            block = compile_block(loss.build_expression(y[rows], product + shift, weights, 1.0), product)
        X = design.matrix if len(rows) == design.n else design.matrix[rows]
        if design.has_intercept:
            stack_columns = sp.hstack if sp.issparse(X) else np.hstack
            X = stack_columns([X, np.ones((len(rows), 1))])
        return compose_block(block, X)


def _build_quantile_block(level: float, y: Array, weights: Array) -> Block:
    """Return the block in eta of `weights`'t, subject to t >= k (y - eta) for k = level and level - 1."""
    n = len(y)
    slopes = np.repeat([level, level - 1], n)
    entries = np.column_stack([-slopes, -np.ones(2 * n)])
    columns = np.tile(np.arange(2 * n, dtype=np.int32).reshape(2, n).T, (2, 1))
    A = sp.csr_array((entries.ravel(), columns.ravel(), np.arange(0, 4 * n + 1, 2, dtype=np.int32)))
    cones = (Cones(ConeKind.NONNEGATIVE, 2 * n),)
    return Block(
        sp.csr_array(A.shape), np.append(np.zeros(n), weights), 0.0, A, -slopes * np.tile(y, 2), cones
    )


def _build_penalty(penalty: Penalty, b: Any) -> Any:
    if not penalty.operator.shape[0]:
        return penalty.compute_value(np.zeros(0))
    return penalty.build_expression(_multiply(penalty.operator, b))


def _multiply(operator: Operator, b: Any) -> Any:
    return b if isinstance(operator, IdentityOperator) else operator.matrix @ b


def _compute_rows(operator: Operator, coef: Array) -> Array:
    """Return D b, with 0 for each entry that is rounding error."""
    rows = operator.matvec(coef)
    return np.where(np.abs(rows) > TIGHT_TOLERANCE * operator.abs_matvec(np.abs(coef)), rows, 0.0)


def _compress_squared_loss(problem: ConvexProblem) -> tuple[Block, bool]:
    """Return the block of RSS/2 up to a constant, and whether it is known to be strictly convex."""
    quadratic = problem.quadratic
    design = problem.design
    no_rows = sp.csr_array((0, design.p)), np.zeros(0)
    gradient = np.array(quadratic.compute_gradient(np.zeros(design.p)))
    if isinstance(design, IdentityDesign):
        hessian = sp.diags_array(design.explicit_weights, format="csr")
        return Block(hessian, gradient, 0.0, *no_rows), design.has_full_column_rank
    y = design.sqrt_weights * quadratic.y
    if design.is_sparse and not design.has_intercept:
        return _build_residual_block(sp.diags_array(design.sqrt_weights) @ design.matrix, y), False
    if design.n > design.p and _is_well_conditioned(quadratic.gram, design.column_norms):
        hessian = stack_rows([SparseRows.from_dense(quadratic.gram)], design.p)
        return Block(hessian, gradient, 0.0, *no_rows), True
    X = design.whiten_columns(design.matrix)
    if design.n <= design.p:
        return _build_residual_block(X, y), False
    return _build_residual_block(*_compress_rows(X, y, design.column_norms)), False


def _compress_rows(X: Array, y: Array, column_norms: Array) -> tuple[Array, Array]:
    """Return Q'X and Q'y, where Q spans the columns of X. A row for a dependent column would be noise."""
    units = np.where(column_norms > 0, column_norms, 1.0)
    triangle = np.linalg.qr(np.column_stack([X / units, y]), mode="r")
    Q, R, pivots = scipy.linalg.qr(triangle[:, :-1], mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(R.diagonal()) > RANK_TOLERANCE)
    return R[:rank, np.argsort(pivots)] * units, Q[:, :rank].T @ triangle[:, -1]


def _is_well_conditioned(gram: Array, column_norms: Array) -> bool:
    if not column_norms.all():
        return False
    correlations = gram / np.outer(column_norms, column_norms)
    factor, status = lapack.dpotrf(correlations)
    norm = np.abs(correlations).sum(axis=0).max()
    return not status and lapack.dpocon(factor, norm)[0] > MIN_GRAM_RECIPROCAL_CONDITION


def _build_residual_block(X: Matrix, y: Array) -> Block:
    """Return the block of ||r||² / 2 subject to X b + r = y."""
    n, p = X.shape
    hessian = sp.csr_array((np.ones(n), (np.arange(p, p + n),) * 2), (p + n, p + n))
    A = sp.hstack([sp.csr_array(X), sp.eye_array(n, format="csr")], "csr")
    A.eliminate_zeros()
    return Block(hessian, np.zeros(p + n), 0.0, A, y, (Cones(ConeKind.ZERO, n),))


@dataclass(frozen=True, eq=False)
class ConicOptimum(ProgramOptimum):
    """A certified minimizer of a `ConvexProblem`."""

    route: ConicRoute

    @property
    def coef(self) -> Array:
        return self.solution.point.x[: self.route.problem.design.p]

    @property
    def center(self) -> float:
        design = self.route.problem.design
        origin, _ = self.route.predictor_range
        if self.route.is_compressed or not design.has_intercept:
            return origin
        return float(origin + self.solution.point.x[design.p] + design.column_means @ self.coef)

    def compute_loss(self) -> float:
        problem = self.route.problem
        y, offset = self.route.response
        eta = problem.design.matvec(self.coef)
        if isinstance(problem.loss, SquaredLoss):
            y = problem.quadratic.y
        else:
            eta = eta + self.center + offset
        weights = problem.design.explicit_weights
        rows = np.flatnonzero(weights)
        return float(weights[rows] @ problem.loss.compute_values(y[rows], eta[rows]))

    def compute_rows(self, term_index: int) -> Array:
        """Return D b for a term."""
        return _compute_rows(self.route.problem.penalties[term_index].operator, self.coef)

    def evaluate_term(self, term_index: int, x: Array) -> float:
        penalty = self.route.problem.penalties[term_index]
        return penalty.compute_value(_compute_rows(penalty.operator, x[: len(self.coef)]))

    def compute_df(self) -> float:
        if not self.is_exact:
            raise InputError(f"{INEXACT}, and df is not defined.")
        problem = self.route.problem
        parametric = self.route.solver.parametric
        is_curved = any(
            0 < lam < np.inf and term.P.nnz for term, lam in zip(parametric.terms, self.solution.lam)
        )
        if is_curved and not isinstance(problem.loss, SquaredLoss):
            raise InputError(f"df is not available for loss={problem.loss!r} with a quadratic term.")
        return compute_face_df(parametric, self.solution, problem.design)

    def refit_on_face(self) -> tuple[ConvexProblem, Optimum]:
        problem = self.route.problem
        if not self.is_exact:
            raise InputError(f"{INEXACT}, and there are no exact zeros for refit() to keep.")
        if not all(isinstance(penalty, StructuredPenalty) for penalty in expand_sums(problem.penalties)):
            raise InputError(
                "refit() keeps the zero rows of D b, which do not describe the face of a Convex term."
            )
        blocks: list[tuple[Matrix, Any, Any]] = [
            (penalty.operator.matrix[self.compute_rows(term_index) == 0], 0.0, 0.0)
            for term_index, penalty in enumerate(problem.penalties)
        ]
        if (constraints := problem.constraints) is not None:
            rows = constraints.operator.matvec(self.coef)
            tolerance = TIGHT_TOLERANCE * constraints.operator.abs_matvec(np.abs(self.coef))
            lower = np.where(constraints.upper - rows <= tolerance, constraints.upper, constraints.lower)
            upper = np.where(rows - constraints.lower <= tolerance, constraints.lower, constraints.upper)
            blocks.append((constraints.operator.matrix, lower, upper))
        restricted = replace(problem, penalties=(), constraints=stack_constraints(blocks))
        return restricted, ConicRoute(restricted).solve_problem(Hyperparameters((), ()))

    def find_zero_groups(self, term_index: int) -> Array:
        if not self.is_exact:
            raise InputError(f"{INEXACT}, and no zero is exact. Compare fit.coef with a threshold instead.")
        penalty = self.route.problem.penalties[term_index]
        zero_mask = self.compute_rows(term_index) == 0
        return penalty.to_group_mask(zero_mask) if isinstance(penalty, StructuredPenalty) else zero_mask
