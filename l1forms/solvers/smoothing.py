"""Squared terms on differences, where H = X'WX + 2 sum lam D'D is too ill-conditioned for Newton's method.

The fit solves the first-order system of `linalg.augmented_system`, which gives the rows v = D b without
differencing b.

A bound P = t is met by a search on log lam. With x = H⁻¹ 2 lam D'v, which is one more solve,

    db / dlog lam = -x,    dlog P / dlog lam = -2 s,    s = v'D x / v'v  in (0, 1].

1 / sqrt(P) is concave in lam, so its Newton step, lam (1 + (sqrt(P / t) - 1) / s), never exceeds the root.
Far from the root the Newton step on log P, lam (P / t)^(1 / 2s), crosses the decades faster.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import qr

from l1forms.errors import SolveError
from l1forms.linalg.augmented_system import (
    AugmentedSystem,
    FactoredBlock,
    compute_geometric_mean,
    factor_matrix,
    factor_operator,
)
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.penalties import SquaredPenalty, StructuredPenalty
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.utils.arrays import EPS, to_dense
from l1forms.utils.typing import Array, Matrix

BANDED_OPERATORS = (ChainOperator, DifferenceOperator, CyclicOperator, SelectionOperator)

# A term's stiffness is the largest ratio of its curvature to the data's, over the coefficients.
MIN_STIFFNESS = 1e6  # from here on, the normal equations lose too many digits
NEGLIGIBLE_STIFFNESS = 1e-80  # stands for lam = 0, and selects the minimizer with the least ||D b||²
FIXED_ROW_SCALE = 1e75  # stands for an infinite weight, even at the negligible stiffness
MAX_DENSE_ENTRIES = 20_000_000  # of an X that is made dense
MAX_COMPRESSED_ENTRIES = 4_000_000  # of that X, once it has no more rows than columns
MAX_DENSE_COLUMNS = 5000
MAX_SEARCH_STEPS = 120
MAX_LOG_STEP = 30.0  # of lam, beyond its known lower bound
SEARCH_TOLERANCE = 1e-13  # relative, of the norm and of the bracket on lam


class SmoothingIterate(NamedTuple):
    """The unknowns of the augmented system at `lam`, and each term's rows D b."""

    lam: list[float]
    unknowns: Array
    rows: list[Array]

    def compute_norm(self, term_index: int) -> float:
        return float(self.rows[term_index] @ self.rows[term_index])


def is_banded(problem: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether the model smooths a signal along one axis, which this method always solves."""
    if not is_quadratic(problem, hyperparameters):
        return False
    operators = [penalty.operator for penalty in problem.penalties]
    quadratic = (remove_intercept(problem) or problem).quadratic
    return (
        isinstance(quadratic, SignalModel)
        and all(isinstance(D, BANDED_OPERATORS) for D in operators)
        and not (
            problem.design.has_full_column_rank
            and not problem.constraints
            and all(lam == 0 for lam in hyperparameters.lam)
        )
    )


def compute_tangent(problem: Problem, iterate: Iterate, term_index: int) -> Array:
    """Return db / dlam for one term, at an iterate from `solve_if_stiff`."""
    smoother = Smoother(problem)
    system = smoother.build_system(iterate.lam[: len(problem.penalties)])
    rows = iterate.compute_rows(problem, term_index)
    response = system.solve(system.build_rhs(0.0, {term_index: smoother.to_target(term_index, rows)}))
    return -response[: problem.design.p] / smoother.get_effective_lam(iterate.lam, term_index)


def is_quadratic(problem: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether all terms are squared, some on differences, with at most one radius.

    The only constraints allowed are the fixed rows of banded terms, which are independent.
    """
    penalties = problem.penalties
    if problem.constraints is not None and (
        problem.constraints.user_row_count
        or not all(isinstance(penalty.operator, BANDED_OPERATORS) for penalty in penalties)
    ):
        return False
    return (
        all(isinstance(penalty, SquaredPenalty) and penalty.operator.shape[0] for penalty in penalties)
        and not all(isinstance(penalty.operator, SelectionOperator) for penalty in penalties)
        and hyperparameters.lam.count(None) <= 1
        and 0 not in hyperparameters.radius
    )


def stiffen_fixed_rows(penalty: StructuredPenalty) -> StructuredPenalty:
    """Return the penalty with a weight on its fixed rows that makes them zero at every lam."""
    if penalty.fixed_mask is None:
        return penalty
    row_sums = penalty.operator.abs_matvec(np.ones(penalty.operator.shape[1]))
    return penalty.with_operator(
        penalty.operator.scale_rows(np.where(penalty.fixed_mask, FIXED_ROW_SCALE / row_sums, 1.0))
    )


def compress_rows(quadratic: QuadraticModel, columns: Matrix) -> Array:
    """Return a dense matrix with the Gram matrix of the centered, weighted `columns`, and no extra rows."""
    A = quadratic.design.whiten_columns(columns)
    if len(A) <= A.shape[1]:
        return A
    if (
        quadratic.design.weights is not None
    ):  # Householder QR keeps the light rows if the heavy ones come first
        A = A[np.argsort(-quadratic.design.weights)]
    return qr(A, mode="r")[0][: A.shape[1]]


def remove_intercept(problem: Problem) -> Problem | None:
    """Return the equivalent signal, if each row of X selects one coefficient and no term sees a constant."""
    quadratic = problem.quadratic
    if not (
        quadratic.design.has_intercept
        and quadratic.design.is_sparse
        and quadratic.design.n == quadratic.design.matrix.nnz
    ):
        return None
    if problem.constraints is not None or not is_shift_invariant(problem):
        return None
    if (quadratic.design.matrix.data != 1).any() or (
        quadratic.design.matrix @ np.ones(quadratic.design.p) != 1
    ).any():
        return None
    weights = quadratic.design.rmatvec(np.ones(quadratic.design.n))
    return replace(
        problem,
        quadratic=SignalModel(quadratic.design.rmatvec(quadratic.y) / replace_zeros(weights), weights),
    )


def is_shift_invariant(problem: Problem) -> bool:
    ones = np.ones(problem.design.p)
    return not any(penalty.operator.matvec(ones).any() for penalty in problem.penalties)


class Smoother:
    """A problem with squared terms alone. It keeps the system of the latest lam."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.quadratic = problem.quadratic
        self.data_squares = replace_zeros(self.quadratic.design.column_norms**2)
        self.stiffnesses = [  # at lam = 1
            float((2 * penalty.operator.matrix.power(2).sum(axis=0) / self.data_squares).max())
            for penalty in problem.penalties
        ]
        self._latest_system: tuple[list[float], AugmentedSystem] | None = None

    def is_stiff(self, lam: Sequence[float]) -> bool:
        return any(value * stiffness > MIN_STIFFNESS for value, stiffness in zip(lam, self.stiffnesses))

    def is_affordable(self) -> bool:
        quadratic = self.quadratic
        if quadratic.design.is_sparse and not quadratic.design.has_intercept:
            return True
        return (
            quadratic.design.p <= MAX_DENSE_COLUMNS
            and quadratic.design.n * quadratic.design.p <= MAX_DENSE_ENTRIES
            and min(quadratic.design.n, quadratic.design.p) * quadratic.design.p <= MAX_COMPRESSED_ENTRIES
        )

    def is_regular(self, active_terms: Sequence[bool]) -> bool:
        """Return whether the data determine every direction that the active terms leave free."""
        if self.quadratic.design.has_full_column_rank:
            return True
        penalties = self.problem.penalties
        masks = [np.full(term.operator.shape[0], active) for term, active in zip(penalties, active_terms)]
        basis = replace(self.problem, constraints=None).stack_active_rows(masks).basis
        return not basis.shape[1] or not self.quadratic.factorize_hessian(basis).is_singular()

    def get_effective_lam(self, lam: Sequence[float], term_index: int) -> float:
        return lam[term_index] or NEGLIGIBLE_STIFFNESS / max(self.stiffnesses)

    @cached_property
    def _penalty_blocks(self) -> list[FactoredBlock]:
        """Of ||D b||² for each term."""
        return [
            factor_operator(stiffen_fixed_rows(penalty).operator, 1.0) for penalty in self.problem.penalties
        ]

    @cached_property
    def _data_rows(self) -> tuple[FactoredBlock, Array] | None:
        """The block and the target of the loss, or None for a signal, whose loss is the diagonal.

        With X'y in place of the target, its rounding error would enter the null space of X.
        """
        quadratic = self.quadratic
        design = quadratic.design
        if isinstance(quadratic, SignalModel):
            return None
        if design.is_sparse and not design.has_intercept:
            A = sp.diags_array(design.sqrt_weights) @ design.matrix
            response = design.sqrt_weights * quadratic.y
        else:
            rows = compress_rows(quadratic, np.column_stack([to_dense(design.matrix), quadratic.y]))
            A = rows[:, :-1]
            response = rows[:, -1]
        block = factor_matrix(A, is_data=True)
        return block, response / block.row_scales

    def to_target(self, term_index: int, rows: Array) -> Array:
        """Return rows of D b without the row weights of D."""
        return rows / self._penalty_blocks[term_index].row_scales

    def build_system(self, lam: list[float]) -> AugmentedSystem:
        if self._latest_system is None or self._latest_system[0] != lam:
            self._latest_system = None  # free the old factorization first
            blocks = [
                block._replace(weight=2 * self.get_effective_lam(lam, index))
                for index, block in enumerate(self._penalty_blocks)
            ]
            design = self.quadratic.design
            diagonal = np.zeros(design.p)
            if self._data_rows:
                blocks.append(self._data_rows[0])
            else:
                diagonal = design.apply_weights(np.ones(design.p))
            reference_weight = compute_geometric_mean(design.column_norms**2)
            self._latest_system = lam[:], AugmentedSystem(diagonal, blocks, reference_weight)
        return self._latest_system[1]

    def _extract_rows(self, system: AugmentedSystem, unknowns: Array, term_index: int) -> Array:
        return system.get_residual(unknowns, term_index) / np.sqrt(system.blocks[term_index].weight)

    def solve_at_lam(self, lam: list[float]) -> SmoothingIterate:
        system = self.build_system(lam)
        if self._data_rows:
            rhs = system.build_rhs(0.0, {len(lam): self._data_rows[1]})
        else:
            rhs = system.build_rhs(self.quadratic.design.rmatvec(self.quadratic.y), {})
        unknowns = system.solve(rhs)
        rows = [self._extract_rows(system, unknowns, index) for index in range(len(lam))]
        return SmoothingIterate(lam, unknowns, rows)

    def _compute_elasticity(self, iterate: SmoothingIterate, term_index: int) -> float:
        """Return s of the module docstring."""
        system = self.build_system(iterate.lam)
        rows = iterate.rows[term_index]
        response = system.solve(system.build_rhs(0.0, {term_index: self.to_target(term_index, rows)}))
        elasticity = 1 + rows @ self._extract_rows(system, response, term_index) / (rows @ rows)
        return float(np.clip(elasticity, EPS, 1.0))

    def find_multiplier(
        self, lam: list[float], term_index: int, radius: float, min_lam: float
    ) -> SmoothingIterate:
        """Return the fit whose norm equals `radius`, or the fit at `min_lam` if its norm is no larger."""

        def solve_at(value: float) -> SmoothingIterate:
            return self.solve_at_lam([*lam[:term_index], float(value), *lam[term_index + 1 :]])

        below_root = solve_at(min_lam)
        if below_root.compute_norm(term_index) <= radius * (1 + SEARCH_TOLERANCE):
            return below_root
        above_root = None
        value = lam[term_index]
        if not min_lam < value < np.inf:
            value = 2 * min_lam + 1 / self.stiffnesses[term_index]
        lower_bound = min_lam
        for _ in range(MAX_SEARCH_STEPS):
            iterate = solve_at(value)
            norm_ratio = iterate.compute_norm(term_index) / radius
            if abs(norm_ratio - 1) <= SEARCH_TOLERANCE:
                return iterate
            if norm_ratio > 1:
                below_root = iterate
            else:
                above_root = iterate
            low = below_root.lam[term_index]
            high = np.inf if above_root is None else above_root.lam[term_index]
            if above_root is not None and high <= low * (1 + SEARCH_TOLERANCE):
                return _interpolate_to_radius(below_root, above_root, term_index, radius)
            elasticity = self._compute_elasticity(iterate, term_index) if norm_ratio else 1.0
            concave_step = value * (1 + (np.sqrt(norm_ratio) - 1) / elasticity)
            lower_bound = max(lower_bound, low, concave_step if concave_step < high else 0.0)
            log_change = np.log(max(norm_ratio, np.finfo(float).tiny)) / (2 * elasticity)
            if value / 2 < concave_step < 2 * value:
                value = concave_step
            else:
                value = max(value * np.exp(np.clip(log_change, -MAX_LOG_STEP, MAX_LOG_STEP)), concave_step)
                value = value if value >= lower_bound else np.nan
            if not low < value < high:
                value = _bisect_logarithmically(lower_bound if lower_bound < high else low, high)
        raise SolveError("The search for the multiplier of the squared term did not converge.")


def _bisect_logarithmically(low: float, high: float) -> float:
    if high == np.inf:
        return 2 * low
    return np.sqrt(low) * np.sqrt(high) if low else high * np.exp(-MAX_LOG_STEP)


def _interpolate_to_radius(
    below_root: SmoothingIterate, above_root: SmoothingIterate, term_index: int, radius: float
) -> SmoothingIterate:
    """Return the mix with norm `radius` of two fits that differ only by rounding, on either side of it."""
    start = above_root.rows[term_index]
    step = below_root.rows[term_index] - start
    slack = radius - above_root.compute_norm(term_index)
    initial_rate = start @ step
    fraction = float(slack / (initial_rate + np.sqrt(initial_rate**2 + slack * (step @ step))))
    return SmoothingIterate(
        [a + fraction * (b - a) for a, b in zip(above_root.lam, below_root.lam)],
        above_root.unknowns + fraction * (below_root.unknowns - above_root.unknowns),
        [a + fraction * (b - a) for a, b in zip(above_root.rows, below_root.rows)],
    )
