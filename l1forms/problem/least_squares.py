"""The quadratic model Q(b) = (1/2) sum w (y - intercept - X b)², minimized over the intercept.

With y and X centered, Q has the gradient Xc' W (Xc b - y) and the Hessian Xc' W Xc, the Gram matrix.
"""

from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis, SubsetBasis
from l1forms.linalg.conjugate_gradients import build_iterative_solver
from l1forms.linalg.factorization import (
    Cholesky,
    Factorization,
    apply_woodbury,
    compute_dense_gram,
    factorize_capacitance,
    factorize_dense,
    factorize_sparse,
    factorize_stiff,
    replace_zeros,
)
from l1forms.problem.column_reduction import ColumnReduction, reduce_columns
from l1forms.problem.design import DesignMatrix, IdentityDesign, build_design
from l1forms.problem.losses import SQUARED_LOSS
from l1forms.problem.single_precision import prefers_single_precision
from l1forms.utils.arrays import compute_max, make_filled, make_readonly, to_dense
from l1forms.utils.typing import Array, Matrix

MAX_FULL_GRAM_COLUMNS = 128  # up to here, the full Gram matrix costs no more than a few passes over X
MAX_FREE_GRAM_FLOPS = 2e5  # such a Gram matrix is always used, so the rounding is the same in every solve
MAX_DENSE_FACE_DIMENSION = 1000  # up to here, a dense Hessian is formed for any X
MAX_DENSE_HESSIAN_DIMENSION = 10_000  # up to here, it is formed for a dense X that is not too wide
MAX_DENSE_HESSIAN_ASPECT_RATIO = 2  # columns per row
MAX_DENSE_SIGNAL_DIMENSION = 200  # up to here, a signal's Hessian is factorized as a dense matrix
MAX_SPARSE_GRAM_ROW_ENTRIES = 8  # mean nonzeros per row of X for which the Gram matrix is kept sparse
MIN_WOODBURY_ASPECT_RATIO = 1.5  # columns per row
MAX_WOODBURY_COLUMN_ENTRIES = 4  # mean nonzeros per column of C for which C'C is tested for being diagonal
SUBMATRIX_CHUNK_ENTRIES = 30_000  # rows of the Gram matrix with this many entries stay in the cache
MIN_REDUCED_ENTRIES = 100_000  # n p from which the sufficient statistics replace the rows of a tall X
MIN_REDUCED_ASPECT_RATIO = 4  # rows per column
MIN_REDUCED_FACE_DIMENSION = 50  # from which the search for integer dependencies costs less than an SVD
MAX_WOODBURY_CONDITION = 1e10  # bound on the condition number of the n x n matrix


class GramBlock(NamedTuple):
    """The principal submatrix of the Gram matrix at the columns `index`, which need not be sorted."""

    index: Array  # type: ignore[assignment]
    gram: Array

    def get_positions(self, column_indices: Array) -> Array:
        """Return the position of each of `column_indices` in `index`."""
        order = self.index.argsort()
        return order[self.index.searchsorted(column_indices, sorter=order)]

    def get_submatrix(self, column_indices: Array) -> Array:
        """Return a copy of the Gram matrix at `column_indices`, which must be a subset of `index`."""
        if column_indices.tobytes() == self.index.astype(column_indices.dtype, copy=False).tobytes():
            return self.gram.copy()
        positions = self.get_positions(column_indices)
        submatrix = np.empty((len(positions), len(positions)))
        chunk_row_count = 1 + SUBMATRIX_CHUNK_ENTRIES // (1 + len(self.index))
        for start in range(0, len(positions), chunk_row_count):
            rows = slice(start, start + chunk_row_count)
            self.gram.take(positions[rows], 0).take(positions, 1, out=submatrix[rows], mode="clip")
        return submatrix


class _GradientCacheEntry(NamedTuple):
    coef_bytes: bytes
    fitted: Array
    gradient: Array


class QuadraticModel:
    """A design matrix and a response, with caches of the products that successive steps share.

    The data never changes. Each cache entry is replaced in one assignment, so threads can share a model.
    The keyword arguments are those of `build_design`.

    Attributes
    ----------
    design
        The model's own copy of X, with the row weights.
    y
        The response minus `y_mean`.
    y_mean
        The weighted mean of the response, or 0 without an intercept.
    y_norm
        The weighted norm of `y`.
    cached_gram
        `gram` if it has been computed, and otherwise None.
    latest_block
        The last partial Gram matrix that `get_gram_block` returned.
    independent_columns
        The indices of the last columns that a factorization showed to be clearly independent.
    """

    design: DesignMatrix
    cached_gram: Array | None = None
    latest_block: GramBlock | None = None
    independent_columns: Array | None = None
    _latest_gradient: _GradientCacheEntry | None = None
    _is_compressed = False
    _has_tried_single_precision = False

    def __init__(
        self,
        X: Matrix,
        y: Array,
        weights: Array | None = None,
        intercept: bool = False,
        *,
        has_full_column_rank: bool = False,
        factor_columns: tuple[Array, ...] = (),
        may_compile: bool = False,
    ) -> None:
        self.y, self.y_mean = _center_response(y, weights) if intercept else (y, 0.0)
        self.design, correlations = build_design(
            X,
            self.y,
            weights,
            intercept,
            has_full_column_rank=has_full_column_rank,
            factor_columns=factor_columns,
            may_compile=may_compile,
        )
        self.y_norm = self.design.compute_norm(self.y)
        self._gradient_at_zero = make_readonly(-correlations)

    @classmethod
    def from_design(cls, design: DesignMatrix, y: Array) -> Self:
        """Return the model of `y` on an existing `design`, whose matrix is not copied."""
        model = cls.__new__(cls)
        model.design = design
        model.y, model.y_mean = _center_response(y, design.weights) if design.has_intercept else (y, 0.0)
        model.y_norm = design.compute_norm(model.y)
        model._gradient_at_zero = make_readonly(-design.rmatvec(model.y))
        return model

    def with_added_shift(self, shift: Array) -> Self:
        """Return the model of X + 1 `shift`', sharing this one's arrays. Only the intercept differs."""
        model = copy(self)
        model.design = replace(self.design, shift=self.design.shift + shift)
        return model

    def divide_columns(self, scales: Array) -> Self:
        """Divide each column of a new model by its scale, in place, and return the model."""
        design = self.design
        matrix = design.matrix
        if design.is_sparse:
            matrix.data /= scales.repeat(np.diff(matrix.indptr))
        else:
            matrix /= scales
        self.design = replace(
            design,
            shift=design.shift / scales,
            column_means=design.column_means / scales,
            column_norms=design.column_norms / scales,
        )
        self._gradient_at_zero = make_readonly(self._gradient_at_zero / scales)
        return self

    def compute_fitted(self, b: Array) -> Array:
        """Return Xc b: the fitted values minus `y_mean`."""
        cached = self._latest_gradient
        if cached is not None and b.ndim == 1 and cached.coef_bytes == b.tobytes():
            return cached.fitted.copy()
        return self.design.matvec(b)

    def compute_gradient(self, b: Array) -> Array:
        """Return Xc' W (Xc b - y), read-only. The latest is cached, because each pipeline step needs it."""
        coef_bytes = b.tobytes()
        cached = self._latest_gradient
        if cached is None or cached.coef_bytes != coef_bytes:
            if not np.count_nonzero(b):
                return self._gradient_at_zero
            fitted = self.design.matvec(b)
            derivatives, _ = SQUARED_LOSS.compute_derivatives(self.y, fitted)
            # Center again: the column means would amplify a rounding error in the mean of the residuals.
            gradient = self.design.rmatvec(self.design.center_values(derivatives))
            cached = _GradientCacheEntry(coef_bytes, fitted, make_readonly(gradient))
            self._latest_gradient = cached
        return cached.gradient

    def compute_intercept(self, b: Array) -> float:
        """Return the intercept that minimizes the loss at `b`."""
        return self.design.compute_intercept(self.y_mean, b)

    def compute_gradient_scale(self, b: Array) -> Array:
        """Return a bound on the magnitude of the terms that each entry of the gradient sums."""
        column_norms = self.design.column_norms
        return column_norms * (self.y_norm + column_norms.dot(np.abs(b)))

    def compute_coefficient_scale(self, b: Array) -> Array:
        """Return the scale of each coefficient's rounding error: max_k |b_k| ||x_k||, divided by ||x_j||."""
        return compute_max(np.abs(b) * self._positive_column_norms) / self._positive_column_norms

    @property
    def reference_scale(self) -> Array:
        """The magnitude at which each coefficient alone gives fitted values with the norm of `y`."""
        return self.y_norm / self._positive_column_norms

    @cached_property
    def _positive_column_norms(self) -> Array:
        """The column norms, with the largest in place of each zero."""
        norms = self.design.column_norms
        if np.count_nonzero(norms) == len(norms):
            return norms
        return np.where(norms > 0, norms, compute_max(norms) or 1.0)

    @property
    def gram(self) -> Array:
        """Xc' W Xc, read-only. It is computed on first access."""
        if self.cached_gram is None:
            self.cached_gram = make_readonly(self.design.compute_gram_rows(np.arange(self.design.p)))
        return self.cached_gram

    def claim_single_precision(self) -> bool:
        """Return whether to approximate the Gram matrix. Later solves share the exact one, and get False."""
        is_first = not self._has_tried_single_precision
        self._has_tried_single_precision = True
        is_cached = self.cached_gram is not None or "row_gram" in vars(self)
        return is_first and not is_cached and prefers_single_precision(self.design)

    def cache_gram(self, gram: Array) -> None:
        """Store `gram`, which must equal Xc' W Xc, for a caller that can compute it more cheaply."""
        self.cached_gram = make_readonly(gram)

    @cached_property
    def column_reduction(self) -> ColumnReduction | None:
        reduction = reduce_columns(self.design, self.gram)
        if reduction is not None and len(reduction.kept_indices) == self.design.p:
            self.independent_columns = reduction.kept_indices
        return reduction

    def share_statistics(self, source: QuadraticModel) -> None:
        """Take the Gram matrix and the column reduction of `source`, which must equal this model's."""
        self.cached_gram = source.gram
        self.column_reduction = source.column_reduction
        self._is_compressed = True

    def find_cheap_reduction(self, min_entry_count: int = MIN_REDUCED_ENTRIES) -> ColumnReduction | None:
        """Return `column_reduction` if it costs less than a dense copy of the rows of X."""
        n, p = self.design.n, self.design.p
        is_tall = n >= MIN_REDUCED_ASPECT_RATIO * p and n * p >= min_entry_count
        has_cheap_gram = self.cached_gram is not None or p <= MAX_FULL_GRAM_COLUMNS
        has_cheap_gram |= self.design.is_sparse and p <= MAX_DENSE_FACE_DIMENSION
        return self.column_reduction if self._is_compressed or (is_tall and has_cheap_gram) else None

    def build_face_factor(self, basis: Basis) -> Array:
        """Return a dense F with F'F = N' Xc' W Xc N, where N is `basis`."""
        if reduction := self.find_cheap_reduction():
            return reduction.factor @ to_dense(basis.restrict_columns(reduction.combinations))
        return self.design.whiten_columns(basis.restrict_columns(self.design.matrix))

    def get_gram_block(self, column_indices: Array, known_block: GramBlock | None) -> GramBlock:
        """Return a block that covers `column_indices`, computing only the rows that `known_block` lacks."""
        p = self.design.p
        if p <= MAX_FULL_GRAM_COLUMNS or len(column_indices) == p or self.cached_gram is not None:
            return GramBlock(np.arange(p), self.gram)
        if known_block is None:
            block = GramBlock(column_indices, self.design.compute_gram_rows(column_indices))
        else:
            block = self._extend_gram_block(known_block, column_indices)
        self.latest_block = block
        return block

    def _extend_gram_block(self, known_block: GramBlock, column_indices: Array) -> GramBlock:
        known_mask = np.isin(column_indices, known_block.index, kind="table")
        if known_mask.all():
            return known_block
        known_count = int(known_mask.sum())
        ordered_indices = np.concatenate([column_indices[known_mask], column_indices[~known_mask]])
        gram = np.empty((len(ordered_indices), len(ordered_indices)))
        gram[:known_count, :known_count] = known_block.get_submatrix(ordered_indices[:known_count])
        gram[known_count:] = self.design.compute_gram_rows(ordered_indices, known_count)
        gram[:known_count, known_count:] = gram[known_count:, :known_count].T
        return GramBlock(ordered_indices, gram)

    def can_factorize(self, dimension: int) -> bool:
        """Return whether a Hessian of this dimension is formed and factorized as a dense matrix."""
        if dimension <= MAX_DENSE_FACE_DIMENSION:
            return True
        max_dimension = min(MAX_DENSE_HESSIAN_ASPECT_RATIO * self.design.n, MAX_DENSE_HESSIAN_DIMENSION)
        return not self.design.is_sparse and dimension <= max_dimension

    def prefers_rows(self, column_count: int) -> bool:
        """Return whether a system in this many columns of X is solved as an n x n system."""
        n = self.design.n
        is_wide = column_count > max(MIN_WOODBURY_ASPECT_RATIO * n, MAX_FULL_GRAM_COLUMNS)
        return is_wide and (self.design.is_sparse or self.can_factorize(n))

    def build_row_solver(self, columns: Matrix, shift: float) -> Factorization:
        """Solve with A A' + `shift` I by conjugate gradients, for A the whitened sparse `columns`."""
        design = self.design
        sqrt_weights = design.sqrt_weights
        transposed_columns = columns.T

        def multiply(a: Array) -> Array:
            residuals = sqrt_weights * a
            if design.has_intercept:
                residuals -= design.explicit_weights * (residuals.sum() / design.weight_sum)
            return sqrt_weights * design.center_values(columns @ (transposed_columns @ residuals)) + shift * a

        def build_sparse_factor() -> Matrix:
            weighted = transposed_columns @ sp.diags_array(sqrt_weights)
            return sp.vstack([weighted, np.sqrt(shift) * sp.eye_array(design.n)])

        scales = np.sqrt(design.explicit_weights * columns.power(2).sum(axis=1) + shift)
        return build_iterative_solver(multiply, scales, build_sparse_factor, is_definite=shift > 0)

    def factorize_hessian(self, basis: Basis, C: Matrix | None = None) -> Factorization:
        """Factorize N' Xc' W Xc N + C'C, the Hessian in z for b = N z, where N is `basis` and C is sparse.

        The first method that applies is used: the Woodbury identity, a dense factorization, a sparse
        factorization, or conjugate gradients, which for a sparse X get a factorization if they stall.
        """
        design = self.design
        column_scales = basis.abs_rmatvec(replace_zeros(design.column_norms))
        if C is not None:
            column_scales = np.sqrt(column_scales**2 + C.power(2).sum(axis=0))
        if isinstance(basis, SubsetBasis) and C is not None:
            factorization = self._factorize_by_woodbury(basis, C)
            if factorization is not None:
                return factorization
        if self.can_factorize(basis.shape[1]):
            return self._factorize_dense_hessian(basis, C, column_scales)

        is_identity = isinstance(basis, SubsetBasis) and np.array_equal(basis.index, np.arange(design.p))
        columns = design.matrix if is_identity else basis.restrict_columns(design.matrix)
        if (
            sp.issparse(columns)
            and not design.has_intercept
            and columns.nnz <= MAX_SPARSE_GRAM_ROW_ENTRIES * design.n
        ):
            gram = design.compute_uncentered_gram(columns)
            if C is None:
                return factorize_sparse(gram, column_scales)
            return factorize_stiff(gram, C, column_scales)
        transposed_columns = columns.T

        def multiply_hessian(z: Array) -> Array:
            product = transposed_columns @ design.apply_weights(design.center_values(columns @ z))
            return product if C is None else product + C.T @ (C @ z)

        def build_sparse_factor() -> Matrix:
            weighted = sp.diags_array(design.sqrt_weights) @ columns
            return weighted if C is None else sp.vstack([weighted, C])

        factorization = build_iterative_solver(
            multiply_hessian, column_scales, build_sparse_factor if design.is_sparse else None
        )
        if C is None and basis.shape[1] > design.n:
            return factorization._replace(is_singular=lambda: True)
        return factorization

    def _factorize_dense_hessian(self, basis: Basis, C: Matrix | None, column_scales: Array) -> Factorization:
        design = self.design
        if isinstance(basis, SubsetBasis):
            hessian = self.get_gram_block(basis.index, self.latest_block).get_submatrix(basis.index)
        elif self.cached_gram is not None or (
            not design.is_sparse and design.n * design.p**2 <= MAX_FREE_GRAM_FLOPS
        ):
            hessian = basis.restrict_columns(basis.restrict_columns(self.gram).T)
        else:
            hessian = design.compute_gram(basis.restrict_columns(design.matrix))
        if C is not None:
            curvature = compute_dense_gram(C)
            hessian = np.add(curvature, hessian, out=curvature)

        def build_factor() -> Array:
            whitened = self.build_face_factor(basis)
            return whitened if C is None else np.vstack([whitened, C.toarray()])

        def factorize_dependent() -> Factorization | None:
            if (
                C is not None
                or not isinstance(basis, SubsetBasis)
                or len(hessian) < MIN_REDUCED_FACE_DIMENSION
            ):
                return None
            reduction = reduce_columns(design.select_columns(basis.index), hessian)
            return None if reduction is None else reduction.factorize_gram(replace_zeros(column_scales))

        return factorize_dense(hessian, column_scales, build_factor, factorize_dependent)

    def _factorize_by_woodbury(self, basis: SubsetBasis, C: Matrix) -> Factorization | None:
        """Use (A'A + E)⁻¹ = E⁻¹ - E⁻¹A'(I + A E⁻¹A')⁻¹A E⁻¹, for the whitened columns A and E = C'C.

        Return None unless A is wide, and E is diagonal and not negligible.
        """
        design = self.design
        column_indices = basis.index
        column_count = len(column_indices)
        if not self.prefers_rows(column_count) or C.nnz > MAX_WOODBURY_COLUMN_ENTRIES * column_count:
            return None
        E = C.T @ C
        diagonal = E.diagonal()
        if E.nnz > column_count or not diagonal.all():
            return None
        if design.column_norms[column_indices] ** 2 @ (1 / diagonal) > MAX_WOODBURY_CONDITION:
            return None
        capacitance: Cholesky | Factorization | None
        if not self.can_factorize(design.n):
            capacitance = self.build_row_solver(
                design.matrix[:, column_indices] @ sp.diags_array(diagonal**-0.5), 1.0
            )
        elif column_count == design.p and diagonal.min() == diagonal.max():
            capacitance = factorize_capacitance(self.row_gram / diagonal[0])
        else:
            scaled_columns = design.matrix[:, column_indices] * diagonal**-0.5
            capacitance = factorize_capacitance(design.compute_row_gram(scaled_columns))
        if capacitance is None:
            return None

        def multiply(v: Array) -> Array:
            return design.sqrt_weights * self.compute_fitted(basis.matvec(v / diagonal))

        def multiply_adjoint(u: Array) -> Array:
            return design.multiply_whitened_adjoint(u)[column_indices]

        def solve(v: Array) -> Array:
            return apply_woodbury(v, multiply, capacitance.solve, multiply_adjoint) / diagonal

        return Factorization(solve, lambda: False, is_ill_conditioned=True)

    @cached_property
    def row_gram(self) -> Array:
        """A A' for A = sqrt(W) Xc. It must not be modified."""
        return self.design.compute_row_gram(self.design.matrix)


class SignalModel(QuadraticModel):
    """The quadratic model of a signal: X = I, with no intercept."""

    def __init__(self, y: Array, weights: Array | None = None) -> None:
        self.design = IdentityDesign.from_weights(len(y), weights)
        self.y = y
        self.y_mean = 0.0
        self.y_norm = self.design.compute_norm(y)

    @cached_property
    def _max_abs_y(self) -> float:
        """The largest |y| on the rows of positive weight."""
        weights = self.design.weights
        y = self.y if weights is None else self.y[weights > 0]
        return float(max(y.max(), -y.min()))

    @property
    def reference_scale(self) -> Array:
        return np.broadcast_to(self._max_abs_y, self.design.p)

    def compute_gradient(self, b: Array) -> Array:
        derivatives, _ = SQUARED_LOSS.compute_derivatives(self.y, b)
        return self.design.apply_weights(derivatives)

    def compute_gradient_scale(self, b: Array) -> Array:
        scale = self._max_abs_y + self.compute_coefficient_scale(b)[0]
        weights = self.design.weights
        return np.broadcast_to(scale, self.design.p) if weights is None else scale * weights

    def compute_coefficient_scale(self, b: Array) -> Array:
        return np.broadcast_to(max(b.max(), -b.min()), self.design.p)

    def factorize_hessian(self, basis: Basis, C: Matrix | None = None) -> Factorization:
        design = self.design
        if C is None:
            return basis.factorize_gram(design.weights)
        if basis.shape[1] <= MAX_DENSE_SIGNAL_DIMENSION:
            return super().factorize_hessian(basis, C)
        gram = basis.compute_gram(design.weights)
        if design.has_full_column_rank:
            squared_scales = gram.diagonal()
        else:
            squared_scales = basis.compute_gram(replace_zeros(design.explicit_weights)).diagonal()
        return factorize_stiff(gram, C, np.sqrt(squared_scales + C.power(2).sum(axis=0)))


def _center_response(y: Array, weights: Array | None) -> tuple[Array, float]:
    """Return `y` minus its weighted mean, and that mean.

    One entry of `y` is subtracted first, so that a constant response becomes exactly 0.
    """
    row_weights = make_filled(len(y), 1.0) if weights is None else weights
    reference = float(y[0 if weights is None else weights.argmax()])
    shifted = y - reference
    shifted_mean = float(row_weights.dot(shifted)) / (len(y) if weights is None else float(weights.sum()))
    return shifted - shifted_mean, reference + shifted_mean
