"""The canonical problem, and the records that pass between the steps of the pipeline.

Everything here is in canonical units: the loss is RSS/2, and coefficients are standardized if the model is.
A block is a penalty or the constraints: an operator with rows that can be active. A list that has one entry
for each block follows the order of `Problem.row_blocks`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.linalg.spline_face import FaceOperator, SplineFace, SplineOperator, find_spline_face
from l1forms.linalg.stacked import StackedOperator, stack_operators
from l1forms.problem.constraints import Constraints
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.losses import SQUARED_LOSS, Loss, SquaredLoss
from l1forms.problem.penalties import Penalty, StructuredPenalty
from l1forms.utils.typing import Array

MIN_MIXED_NORM_RATIO = 100.0  # of the largest column norm of X, or of A, to the smallest


@dataclass(frozen=True, eq=False)
class ConvexProblem:
    """The data, any convex loss and penalties, and linear constraints. `Hyperparameters` selects a form.

    For the squared loss, `quadratic` is the loss, with any offset already subtracted from its response. For
    another loss it holds the design, and `y` and `offset` hold the rows' values. For error messages,
    `name_columns` returns the user's names of the coefficients that a canonical direction changes. If
    `breaks_ties` is False, any minimizer may be returned instead of the one that the tie rule selects.
    """

    quadratic: QuadraticModel
    penalties: tuple[Penalty, ...]
    constraints: Constraints | None = None
    loss: Loss = SQUARED_LOSS
    y: Array | None = None
    offset: Array | None = None
    name_columns: Callable[[Array], Sequence[str]] | None = None
    breaks_ties: bool = True

    @property
    def design(self) -> DesignMatrix:
        return self.quadratic.design


@dataclass(frozen=True, eq=False)
class Problem(ConvexProblem):
    """Least squares with structured penalties: the problem that the solvers and the face work on."""

    penalties: tuple[StructuredPenalty, ...]

    @cached_property
    def row_blocks(self) -> tuple[StructuredPenalty | Constraints, ...]:
        """The penalties, followed by the constraints if there are any."""
        return self.penalties if self.constraints is None else (*self.penalties, self.constraints)

    @cached_property
    def operators(self) -> tuple[Operator, ...]:
        """The operator of each block."""
        return tuple([block.operator for block in self.row_blocks])

    @cached_property
    def has_spline_operator(self) -> bool:
        return any(isinstance(operator, SplineOperator) for operator in self.operators)

    def stack_active_rows(self, active_masks: Sequence[Array]) -> StackedOperator:
        """Return the active rows of all blocks as one operator, without the redundant constraints."""
        if self.constraints is not None and self.constraints.fixed_row_count:
            constraint_mask = active_masks[-1] & ~self.find_redundant_constraints(active_masks)
            active_masks = [*active_masks[:-1], constraint_mask]
        return stack_operators(self.design.p, self.operators, active_masks, self.mixed_column_norms)

    @cached_property
    def mixed_column_norms(self) -> Array | None:
        """The column norms of X if a row has no structure, and X or A is in mixed units. Otherwise None."""
        if not any(isinstance(operator, SparseOperator) for operator in self.operators):
            return None
        norms = replace_zeros(self.design.column_norms)
        scales = [norms]
        if self.constraints is not None:  # `standardize` moves the units of X to A
            A = self.constraints.operator
            scales.append(replace_zeros(A.abs_rmatvec(1 / A.abs_matvec(np.ones(A.shape[1])))))
        return norms if any(scale.max() > MIN_MIXED_NORM_RATIO * scale.min() for scale in scales) else None

    def find_redundant_constraints(self, active_masks: Sequence[Array]) -> Array:
        """Return the mask of the constraints that repeat an active penalty row whose dual is unbounded."""
        assert self.constraints is not None
        masks = [np.zeros(self.constraints.user_row_count, bool)]
        for penalty, active_mask in zip(self.penalties, active_masks):
            if penalty.fixed_mask is not None and self.constraints.fixed_row_count:
                masks.append((active_mask & penalty.get_unbounded_mask())[penalty.fixed_mask])
        return np.concatenate(masks)

    def find_spline_face(self, active_masks: Sequence[Array]) -> tuple[int, SplineFace] | None:
        """Return the index and face of the block whose rows and duals need B-splines, if there is one."""
        if not self.has_spline_operator:
            return None
        is_homogeneous = self.constraints is None or self.constraints.is_homogeneous
        return find_spline_face(self.operators if is_homogeneous else self.operators[:-1], active_masks)

    def get_face_operators(self, active_masks: Sequence[Array]) -> Sequence[FaceOperator]:
        """Return each block's operator, in the form that is accurate for coefficients on this face."""
        if not self.has_spline_operator:
            return self.operators
        operators: list[FaceOperator] = list(self.operators)
        if match := self.find_spline_face(active_masks):
            block_index, spline_face = match
            operators[block_index] = spline_face
        return operators

    def add_face_adjoints(self, total: Array, duals: Sequence[Array], active_masks: Sequence[Array]) -> Array:
        """Return `total` + sum D'u. A spline face contributes only its component tangent to the face."""
        for operator, u in zip(self.get_face_operators(active_masks), duals):
            total = total + operator.rmatvec(u)
        return total

    def add_adjoints(self, duals: Sequence[Array], total: Array) -> Array:
        """Return `total` + sum D'u over the blocks."""
        for block, u in zip(self.row_blocks, duals):
            total = total + block.operator.rmatvec(u)
        return total

    def sum_abs_adjoints(self, duals: Sequence[Array]) -> Array:
        """Return sum |D|'u over the blocks."""
        products = (block.operator.abs_rmatvec(u) for block, u in zip(self.row_blocks, duals))
        return sum(products, np.zeros(self.design.p))


def build_problem(
    quadratic: QuadraticModel,
    penalties: Sequence[Penalty],
    constraints: Constraints | None = None,
    loss: Loss = SQUARED_LOSS,
    y: Array | None = None,
    offset: Array | None = None,
    name_columns: Callable[[Array], Sequence[str]] | None = None,
) -> ConvexProblem:
    """Return a `Problem` for the squared loss with structured penalties, and otherwise a `ConvexProblem`."""
    if not isinstance(loss, SquaredLoss):
        return ConvexProblem(quadratic, tuple(penalties), constraints, loss, y, offset, name_columns)
    structured = tuple(penalty for penalty in penalties if isinstance(penalty, StructuredPenalty))
    if len(structured) < len(penalties):
        return ConvexProblem(quadratic, tuple(penalties), constraints)
    return Problem(quadratic, structured, constraints)


class Hyperparameters(NamedTuple):
    """For each term, `lam` if it is penalized or `radius` if it is constrained. The other is None."""

    lam: tuple[float | None, ...]
    radius: tuple[float | None, ...]

    @classmethod
    def make_unpenalized(cls, term_count: int) -> Hyperparameters:
        """Return lam = 0 for each of `term_count` terms."""
        return cls((0.0,) * term_count, (None,) * term_count)

    def replace_term(
        self, term_index: int, lam: float | None = None, radius: float | None = None
    ) -> Hyperparameters:
        """Return a copy in which term `term_index` has this `lam` or `radius`."""
        return Hyperparameters(
            (*self.lam[:term_index], lam, *self.lam[term_index + 1 :]),
            (*self.radius[:term_index], radius, *self.radius[term_index + 1 :]),
        )


class Candidate(NamedTuple):
    """A solver's approximate solution, or a warm start.

    Attributes
    ----------
    coef
        The canonical coefficients.
    lam
        A multiplier for each term. Only those of constrained terms are read.
    active_masks
        For each block, the rows that are zero or at a bound. None means those that are exactly so at `coef`.
    duals
        For each block, the u with gradient + sum D'u = 0. They are needed if the rows are dependent.
    dual_values
        CVXPY's dual value of each term's constraint.
    is_converged
        Whether `coef` is accurate to rounding error. If it is also stationary, no Newton step is taken.
    unrefined_coef
        The coefficients as CVXPY returned them.
    max_rounds
        The rounds of refinement after which another solver is a better start. None means no such limit.
    """

    coef: Array
    lam: Sequence[float]
    active_masks: Sequence[Array] | None = None
    duals: Sequence[Array] | None = None
    dual_values: Sequence[float | None] | None = None
    is_converged: bool = False
    unrefined_coef: Array | None = None
    max_rounds: int | None = None


@dataclass(eq=False)
class Iterate:
    """A primal-dual iterate on a face. Each list has one entry for each block.

    At an optimum, gradient + sum D'(lam subgradient + duals) = 0.

    Attributes
    ----------
    coef
        The canonical coefficients.
    lam
        Each term's multiplier, and 0 for the constraints.
    active_masks
        The rows that the face fixes at zero or at a bound.
    subgradients
        For a penalty, its gradient in D b, with 0 on the active rows. For constraints, the bound sides.
    duals
        The duals of the active rows, and 0 on the other rows.
    has_exact_subgradients
        Whether every term is squared, and `subgradients` / 2 is a more accurate D b than `coef` gives.
    """

    coef: Array
    lam: list[float]
    active_masks: list[Array]
    subgradients: list[Array]
    duals: list[Array]
    has_exact_subgradients: bool = False

    def copy(self) -> Iterate:
        """Return a copy with new lists. The arrays are shared, and must not be modified in place."""
        return Iterate(
            self.coef,
            self.lam[:],
            self.active_masks[:],
            self.subgradients[:],
            self.duals[:],
            self.has_exact_subgradients,
        )

    def activate_rows(self, block_index: int, row_mask: Array, subgradient: Array | float) -> None:
        """Make the rows `row_mask` of a block active. Their duals start at lam times the old subgradient."""
        scaled_subgradient = self.compute_scaled_subgradients()[block_index]
        self.duals[block_index] = np.where(row_mask, scaled_subgradient, self.duals[block_index])
        self.active_masks[block_index] = self.active_masks[block_index] | row_mask
        self.subgradients[block_index] = np.where(row_mask, subgradient, self.subgradients[block_index])

    def compute_scaled_subgradients(self) -> list[Array]:
        """Return lam times the subgradient for each block, and 0 where lam is infinite."""
        return [
            (lam if lam < np.inf else 0.0) * subgradient
            for lam, subgradient in zip(self.lam, self.subgradients)
        ]

    def to_candidate(self) -> Candidate:
        """Return this iterate as a warm start."""
        duals = [u + scaled for u, scaled in zip(self.duals, self.compute_scaled_subgradients())]
        return Candidate(self.coef, self.lam, self.active_masks, duals)

    def compute_rows(self, problem: Problem, term_index: int) -> Array:
        """Return D b for a term, with its active rows exactly 0."""
        if self.has_exact_subgradients:
            return self.subgradients[term_index] / 2
        operator = problem.get_face_operators(self.active_masks)[term_index]
        return operator.matvec(self.coef) * ~self.active_masks[term_index]

    def compute_norm(self, problem: Problem, term_index: int) -> float:
        """Return P(D b) for a term."""
        return problem.penalties[term_index].compute_value(self.compute_rows(problem, term_index))
