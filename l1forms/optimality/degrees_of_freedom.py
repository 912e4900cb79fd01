"""The degrees of freedom of a fit, from its face.

df = tr A (A'A + C'C)⁺ A', for A the centered, weighted X on the face, and C'C the terms' Hessian there.
With no curved penalty this is the rank of A. Each method below returns an estimate of its own rounding error,
and the first accurate one is taken, from the cheapest to the most stable.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack, svdvals

from l1forms.errors import SolveError
from l1forms.linalg.augmented_system import (
    COMPLEX_STEP,
    AugmentedSystem,
    FactoredBlock,
    compute_geometric_mean,
    factor_matrix,
    factor_operator,
    sum_log_derivatives,
)
from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import (
    NULL_SPACE_CURVATURE,
    RANK_TOLERANCE,
    compute_dense_gram,
    compute_svd,
    compute_upper_cholesky,
    factorize_capacitance,
    factorize_symmetric_sparse,
    replace_zeros,
    run_inverse_iteration,
)
from l1forms.optimality.face import Face
from l1forms.optimality.pipeline import Solution
from l1forms.optimality.solution_set import is_provably_unique
from l1forms.problem.least_squares import (
    MAX_DENSE_FACE_DIMENSION,
    MAX_SPARSE_GRAM_ROW_ENTRIES,
    QuadraticModel,
    SignalModel,
)
from l1forms.problem.problem import Iterate, Problem
from l1forms.solvers.smoothing import compress_rows, remove_intercept, stiffen_fixed_rows
from l1forms.utils import limits
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

MAX_DENSE_DIMENSION = 200  # up to this dimension of the face, dense algebra is the quickest
MAX_FIRST_SVD_DIMENSION = 30  # above it, the dense normal equations are tried before the SVD
TRACE_TOLERANCE = 1e-7  # of the error estimate, relative to max(df, 1)
INTEGER_RANK_TOLERANCE = 1e-2  # of the distance from a computed rank to an integer
BACKWARD_ERROR = 4 * EPS  # of a factorization of a matrix with unit columns
MAX_WEIGHT_RATIO = 1e4  # above it, a rank is computed with equal row weights
MAX_FALLBACK_COLUMNS = 2000  # of a sparse face that is made dense as the last resort
MAX_TALL_ROW_ENTRIES = (
    100  # mean non-zeros per row of a large tall face, such as a table's, that stays sparse
)
MIN_INTERCEPT_RESIDUAL = 1e-20  # a smaller mean square means that the fit reproduces a constant

# Each repeat rescales the coefficients, which changes every rounding error, and lowers the regularization.
REPEAT_SCALES = (1.0, 1.37, 0.71)
AUGMENTED_REGULARIZATIONS = (1e-18, 1e-20, 1e-22)
WIDE_REGULARIZATIONS = (1e-10, 1e-11, 1e-12)


class TraceEstimate(NamedTuple):
    value: float
    error: float


FAILED_ESTIMATE = TraceEstimate(np.nan, np.inf)


def compute_degrees_of_freedom(solution: Solution) -> float:
    """Return df to six digits, as an int if no penalty is curved. Raise SolveError if that is impossible."""
    problem = solution.problem
    iterate = solution.iterate.copy()
    if iterate.has_exact_subgradients and problem.constraints is not None and all(iterate.lam[:-1]):
        problem = Problem(problem.quadratic, tuple(map(stiffen_fixed_rows, problem.penalties)))
        iterate = Iterate(
            iterate.coef,
            iterate.lam[:-1],
            iterate.active_masks[:-1],
            iterate.subgradients[:-1],
            iterate.duals[:-1],
            True,
        )
    quadratic = problem.quadratic
    penalized_terms = [
        term_index for term_index in range(len(problem.penalties)) if iterate.lam[term_index] > 0
    ]
    for term_index in set(range(len(problem.penalties))).difference(penalized_terms):
        iterate.active_masks[term_index] = np.zeros_like(iterate.active_masks[term_index])
    is_regular = quadratic.design.has_full_column_rank or (
        solution.is_provably_unique and len(penalized_terms) == len(problem.penalties)
    )
    if not any(
        problem.penalties[term_index].is_curved and iterate.lam[term_index] < np.inf
        for term_index in penalized_terms
    ):
        return _compute_rank(quadratic, problem.stack_active_rows(iterate.active_masks).basis, is_regular)
    if (signal_problem := remove_intercept(problem)) is not None:
        face = Face(signal_problem, solution.hyperparameters, iterate)
        return max(_compute_trace(face, is_provably_unique(face)) - 1, 0.0)
    return _compute_trace(Face(problem, solution.hyperparameters, iterate), is_regular)


def _compute_trace(face: Face, is_regular: bool) -> float:
    curvature = face.compute_hessian_factor()
    if curvature is None or not curvature.count_nonzero():
        return _compute_rank(face.problem.quadratic, face.basis, is_regular)
    for estimate in _HatMatrix(face, curvature, is_regular).iter_estimates():
        if estimate.error <= TRACE_TOLERANCE * max(estimate.value, 1.0):
            return max(estimate.value, 0.0)
    raise SolveError(
        "df cannot be computed to six digits: X and the penalties are too ill-conditioned at this lam. "
        "Remove nearly dependent columns, or narrow the range of the weights."
    )


def _compute_rank(quadratic: QuadraticModel, basis: Basis, is_regular: bool) -> int:
    """Return the rank of the centered X on the face."""
    if is_regular or basis.shape[1] == 0:
        return basis.shape[1]
    quadratic = _equalize_weights(quadratic)
    columns = basis.restrict_columns(quadratic.design.matrix)
    if _is_large_and_sparse(columns):
        rank = _estimate_by_normal_equations(quadratic, columns, None, NULL_SPACE_CURVATURE).value
        if abs(rank - np.round(rank)) <= INTEGER_RANK_TOLERANCE:
            return round(rank)
    is_reduced = quadratic.find_cheap_reduction() is not None
    factor = quadratic.build_face_factor(basis) if is_reduced else _compress_columns(quadratic, columns)
    return _count_singular_values(factor / replace_zeros(basis.abs_rmatvec(quadratic.design.column_norms)))


def _equalize_weights(quadratic: QuadraticModel) -> QuadraticModel:
    """Return a design of the same rank, in which no row's weight hides another row."""
    weights = quadratic.design.weights
    if weights is None or weights.max() <= MAX_WEIGHT_RATIO * weights[weights > 0].min():
        return quadratic
    if isinstance(quadratic, SignalModel):
        return SignalModel(quadratic.y, np.sign(weights))
    return QuadraticModel(
        quadratic.design.matrix, quadratic.y, np.sign(weights), quadratic.design.has_intercept
    )


def _is_large_and_sparse(columns: Matrix) -> bool:
    row_count, column_count = columns.shape
    if column_count <= MAX_DENSE_DIMENSION or not sp.issparse(columns):
        return False
    is_tall = MAX_DENSE_FACE_DIMENSION < column_count <= row_count
    return columns.nnz <= (MAX_TALL_ROW_ENTRIES if is_tall else MAX_SPARSE_GRAM_ROW_ENTRIES) * row_count


def _compress_columns(quadratic: QuadraticModel, columns: Matrix) -> Array:
    limits.check_size_limit(
        limits.DENSE_ENTRIES,
        quadratic.design.n * columns.shape[1] + min(columns.shape) ** 2,
        "For the degrees of freedom, X on the face and its factor",
        "Use fewer rows or columns.",
    )
    return compress_rows(quadratic, columns)


def _select_nonzero(singular_values: Array) -> Array:
    return singular_values > RANK_TOLERANCE * singular_values.max(initial=1.0)


def _count_singular_values(matrix: Array) -> int:
    return int(np.count_nonzero(_select_nonzero(svdvals(matrix))))


def _iter_repeats(
    estimate_trace: Callable[[float, float], TraceEstimate], regularizations: Iterable[float]
) -> Iterator[TraceEstimate]:
    """Yield each `estimate_trace(scale, regularization)`, adding its change to its error."""
    previous = np.inf
    for scale, regularization in zip(REPEAT_SCALES, regularizations):
        try:
            value, error = estimate_trace(scale, regularization)
        except np.linalg.LinAlgError:
            continue
        if np.isfinite(value):
            yield TraceEstimate(value, error + abs(value - previous))
            previous = value


def _estimate_by_normal_equations(
    quadratic: QuadraticModel, columns: Matrix, curvature: Matrix | None, shift: float = 0.0
) -> TraceEstimate:
    """tr H⁻¹G is the derivative of log det(H + z G) at 0. Its relative error is at most ||dH|| ||H⁻¹||."""
    if quadratic.design.has_intercept:
        columns = sp.hstack([columns, np.ones((quadratic.design.n, 1))], format="csr")
    identity = sp.eye_array(columns.shape[1])
    gram = columns.T @ sp.diags_array(quadratic.design.apply_weights(np.ones(quadratic.design.n))) @ columns
    hessian = gram * (1 + COMPLEX_STEP * 1j)
    if curvature is not None:
        padded = curvature @ sp.eye_array(curvature.shape[1], columns.shape[1])
        hessian = hessian + padded.T @ padded
    scaling = sp.diags_array(replace_zeros(hessian.diagonal().real) ** -0.5)
    hessian = sp.csc_array(scaling @ hessian @ scaling + shift * identity)
    lu = factorize_symmetric_sparse(hessian)
    if lu is None:
        return FAILED_ESTIMATE
    trace = sum_log_derivatives(lu.U.diagonal())
    if not np.isfinite(trace):
        return FAILED_ESTIMATE
    vector = run_inverse_iteration(lu.solve, np.ones(columns.shape[1]))
    error = BACKWARD_ERROR * float(np.linalg.norm(vector)) * max(trace, 1.0)
    return TraceEstimate(trace - quadratic.design.has_intercept, error)


class _HatMatrix:
    """The linear map from y to the fitted values on a curved face, and the methods that find its trace."""

    def __init__(self, face: Face, curvature: Matrix, is_regular: bool) -> None:
        self.face = face
        self.curvature = curvature
        self.is_regular = is_regular
        self.quadratic = face.problem.quadratic
        self.columns = face.basis.restrict_columns(self.quadratic.design.matrix)
        self.data_squares = face.basis.abs_rmatvec(self.quadratic.design.column_norms) ** 2
        self.penalty_squares = curvature.power(2).sum(axis=0)

    def iter_estimates(self) -> Iterator[TraceEstimate]:
        column_count = self.columns.shape[1]
        if self._has_diagonal_curvature and self.quadratic.prefers_rows(column_count):
            yield self._estimate_by_row_gram()
        if _is_large_and_sparse(self.columns):
            yield _estimate_by_normal_equations(self.quadratic, self.columns, self.curvature)
            yield from _iter_repeats(self._estimate_by_augmented_system, AUGMENTED_REGULARIZATIONS)
            if column_count <= MAX_FALLBACK_COLUMNS:
                yield self._estimate_by_svd()
            return
        if column_count > max(4 * MAX_DENSE_DIMENSION, 2 * self.quadratic.design.n):
            yield from self._iter_wide_estimates()
        elif column_count > MAX_FIRST_SVD_DIMENSION and self.quadratic.can_factorize(column_count):
            yield self._estimate_by_cholesky()
        if column_count * (self.quadratic.design.n + self.curvature.shape[0]) <= limits.DENSE_ENTRIES or (
            column_count <= self.quadratic.design.n
        ):
            yield self._estimate_by_svd()
        yield from _iter_repeats(self._estimate_by_augmented_system, AUGMENTED_REGULARIZATIONS)

    @cached_property
    def _dense_data(self) -> Array:
        return _compress_columns(self.quadratic, self.columns)

    @cached_property
    def _has_diagonal_curvature(self) -> bool:
        return bool(np.diff(sp.csr_array(self.curvature).indptr).max() == 1 and self.penalty_squares.all())

    def _estimate_by_row_gram(self) -> TraceEstimate:
        """df = n - tr (I + K)⁻¹ for K = A (C'C)⁻¹A'. Its error is at most ||dK|| tr (I + K)⁻¹."""
        design = self.quadratic.design
        if design.n**2 > limits.DENSE_ENTRIES:
            return FAILED_ESTIMATE
        columns = self.columns @ sp.diags_array(self.penalty_squares**-0.5)
        cholesky = factorize_capacitance(design.compute_row_gram(columns))
        if cholesky is None:
            return FAILED_ESTIMATE
        inverse_factor = np.tril(lapack.dtrtri(cholesky.factor, lower=True, overwrite_c=True)[0])
        inverse_trace = float(np.linalg.norm(inverse_factor)) ** 2
        uncentered_trace = design.explicit_weights @ (columns * columns).sum(axis=1)  # bounds ||K||
        return TraceEstimate(
            design.n - inverse_trace, BACKWARD_ERROR * (1 + uncentered_trace) * inverse_trace
        )

    def _estimate_by_cholesky(self) -> TraceEstimate:
        """tr H⁻¹G for a dense H = G + C'C. Its relative error is at most ||dH|| ||H⁻¹||."""
        basis = self.face.basis
        if self.quadratic.cached_gram is None:
            gram = self.quadratic.design.compute_gram(self.columns)
        else:
            gram = basis.restrict_columns(basis.restrict_columns(self.quadratic.cached_gram).T)
        scales = replace_zeros(np.sqrt(self.data_squares + self.penalty_squares))
        scale_products = np.outer(scales, scales)
        hessian = (gram + compute_dense_gram(self.curvature)) / scale_products
        factor = compute_upper_cholesky(hessian)
        if factor is None:
            return FAILED_ESTIMATE
        upper_inverse = lapack.dpotri(factor)[0]
        inverse = upper_inverse + np.triu(upper_inverse, 1).T
        trace = float((inverse * gram / scale_products).sum())
        condition = np.linalg.norm(hessian, 1) * np.linalg.norm(inverse, 1)
        return TraceEstimate(trace, float(BACKWARD_ERROR * condition * max(trace, 1.0)))

    def _estimate_by_svd(self) -> TraceEstimate:
        """With [A; C] = U S V', df is the sum of squares of A's rows of U.

        A backward error e turns column i of U by e / S_i. If that column has the fraction f of its squares in
        A's rows, df moves by 2 sqrt(f (1 - f)) e / S_i + (e / S_i)² at most.
        """
        scales = replace_zeros(np.sqrt(self.data_squares + self.penalty_squares))
        A = self._dense_data / scales
        stacked = np.vstack([A, self.curvature.toarray() / scales])
        U, values, _ = compute_svd(stacked)
        nonzero = _select_nonzero(values)
        if not nonzero.all() and not self._is_rank_reliable(int(nonzero.sum())):
            return FAILED_ESTIMATE
        data_fractions = np.square(U[: len(A), nonzero]).sum(axis=0)
        penalty_fractions = np.square(U[len(A) :, nonzero]).sum(axis=0)
        angles = BACKWARD_ERROR / values[nonzero]
        error = angles @ (2 * np.sqrt(data_fractions * penalty_fractions) + angles)
        return TraceEstimate(float(data_fractions.sum()), float(error))

    def _is_rank_reliable(self, rank: int) -> bool:
        """Return False if heavy rows of A or C may have scaled a direction with data down to rank 0."""
        quadratic = _equalize_weights(self.quadratic)
        is_data_scaled = self.penalty_squares <= MAX_WEIGHT_RATIO * replace_zeros(self.data_squares)
        if quadratic is self.quadratic and is_data_scaled.all():
            return True
        scales = replace_zeros(self.face.basis.abs_rmatvec(quadratic.design.column_norms))
        unit_rows = factor_matrix(self.curvature / scales).factors[0].toarray()
        return (
            _count_singular_values(
                np.vstack([_compress_columns(quadratic, self.columns) / scales, unit_rows])
            )
            == rank
        )

    def _iter_wide_estimates(self) -> Iterator[TraceEstimate]:
        """df = sum k / (1 + k), over the eigenvalues k of A (C'C)⁻¹ A' = Z Z'."""
        A = self._dense_data
        if self.quadratic.design.has_intercept:  # centering leaves one direction with only rounding errors
            A = _remove_direction(A, self.quadratic.design.sqrt_weights)
        if not len(A):
            yield TraceEstimate(0.0, 0.0)
        if self._has_diagonal_curvature:
            Z = A / np.sqrt(self.penalty_squares)
            yield _sum_shrinkage_factors(np.linalg.eigvalsh(Z @ Z.T), power=1)
            yield _sum_shrinkage_factors(svdvals(Z.T), power=2)
        yield from _iter_repeats(partial(self._estimate_by_kernel, A), WIDE_REGULARIZATIONS)

    def _estimate_by_kernel(self, A: Array, scale: float, regularization: float) -> TraceEstimate:
        """For a regularization R and x = (C'C + R)⁻¹a, the row of Z for a row a of A is [C x, sqrt(R) x]."""
        blocks = self._factor_penalties(scale)
        ridge = regularization * self._regularization_scales
        system = AugmentedSystem(ridge, blocks, compute_geometric_mean(ridge))
        rows = []
        cancellation_squares = 0.0  # of the rounding errors of C x, in the blocks that are not factored
        for row in A:
            unknowns = system.solve(system.build_rhs(scale * row, {}))
            x = unknowns[: len(row)]
            residuals = [system.get_residual(unknowns, index) for index in range(len(blocks))]
            rows.append(np.concatenate([np.sqrt(ridge) * x, *residuals]))
            if not all(block.spacings for block in blocks):
                cancellation_squares += EPS**2 * float(self.penalty_squares @ x**2)
        value, error = _sum_shrinkage_factors(svdvals(np.transpose(rows)), power=2)
        return TraceEstimate(value, error + cancellation_squares)

    @cached_property
    def _regularization_scales(self) -> Array:
        """For each coefficient, the lesser of its curvatures from the data and from the penalties."""
        data_squares = replace_zeros(self.data_squares)
        return np.where(
            self.penalty_squares > 0, np.minimum(data_squares, self.penalty_squares), data_squares
        )

    def _factor_penalties(self, scale: float) -> list[FactoredBlock]:
        """Return C in factored form, for coefficients that are divided by `scale`."""
        face = self.face
        iterate = face.iterate.copy()
        blocks = []
        for index in face.get_curved_term_indices():
            penalty = face.problem.penalties[index]
            if penalty.is_quadratic:
                block = factor_operator(penalty.operator, 2 * iterate.lam[index])
                first_factor = face.basis.restrict_columns(scale * block.factors[0])
                blocks.append(block._replace(factors=[first_factor, *block.factors[1:]]))
                iterate.lam[index] = 0.0
        group_curvature = Face(face.problem, face.hyperparameters, iterate).compute_hessian_factor()
        if group_curvature is not None:
            blocks.append(factor_matrix(scale * group_curvature))
        return blocks

    def _estimate_by_augmented_system(self, scale: float, regularization: float) -> TraceEstimate:
        quadratic = self.quadratic
        is_sparse = _is_large_and_sparse(self.columns)
        has_intercept = is_sparse and quadratic.design.has_intercept
        A = scale * sp.csr_array(
            sp.diags_array(quadratic.design.sqrt_weights) @ self.columns if is_sparse else self._dense_data
        )
        blocks = self._factor_penalties(scale)
        reference_weight = compute_geometric_mean(self.data_squares)
        if np.diff(A.indptr).max() <= 1 and not has_intercept:
            diagonal = A.power(2).sum(axis=0)
        else:
            diagonal = np.zeros(A.shape[1])
            blocks.append(factor_matrix(A, is_data=True))
        ridge = 0.0 if self.is_regular else regularization * self._regularization_scales
        system = AugmentedSystem(diagonal, blocks, reference_weight, ridge)
        overlap = self._compute_intercept_overlap(system) if has_intercept else 0.0
        return TraceEstimate(system.compute_trace() - overlap, 0.0)

    def _compute_intercept_overlap(self, system: AugmentedSystem) -> float:
        """Return what centering takes from the trace of a system whose last block is the uncentered data.

        Fit a constant response. By the Sherman-Morrison formula this is the penalties' part of the objective.
        """
        data_index = len(system.blocks) - 1
        target = self.quadratic.design.sqrt_weights / np.sqrt(system.blocks[data_index].weights)
        unknowns = system.solve(system.build_rhs(0.0, {data_index: target}))
        squares = [
            float(np.sum(system.get_residual(unknowns, index) ** 2)) for index in range(data_index + 1)
        ]
        if squares[data_index] <= MIN_INTERCEPT_RESIDUAL * self.quadratic.design.weight_sum:
            return 1.0
        return sum(squares[:data_index]) / sum(squares)


def _sum_shrinkage_factors(values: Array, power: int) -> TraceEstimate:
    """Return sum k / (1 + k) for k = values ** power, each value with the largest one's rounding error."""
    offsets = BACKWARD_ERROR * values.max() * np.array([[-1.0], [0.0], [1.0]])
    eigenvalues = (values + offsets).clip(0) ** power
    lower, value, upper = (eigenvalues / (1 + eigenvalues)).sum(axis=1)
    return TraceEstimate(float(value), float(upper - lower))


def _remove_direction(A: Array, direction: Array) -> Array:
    """Return the rows of A in an orthonormal basis of the complement of `direction`, which is >= 0."""
    reflector = direction / np.linalg.norm(direction)
    reflector[0] += 1
    return A[1:] - np.outer(reflector[1:], reflector @ A / reflector[0])
