"""Equations E d = 0 that hold exactly when X d = 0, for the centered X on the rows of positive weight.

The rows of X are such equations, but they mix the units of all the columns, and no elimination recovers an
exact null direction from them. A tall X gives the exact equations T of its `ColumnReduction`. Otherwise E
uses the rows last:

1. The indicators of a factor sum to 1, so a common shift of its levels is a null direction if the intercept
   or another factor absorbs it. Contrasts with a reference level remove these directions exactly.
2. A remaining column that is in no linear dependency gets the equation d_j = 0.
3. Only the other columns get rows of X, which are reduced to echelon form if their units differ.
"""

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lu, qr, solve_triangular

from l1forms.linalg.basis import Basis, SubsetBasis
from l1forms.linalg.factorization import RANK_TOLERANCE
from l1forms.linalg.operator import build_csr
from l1forms.linalg.stacked import restrict_rows
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import (
    MAX_DENSE_FACE_DIMENSION,
    MAX_FULL_GRAM_COLUMNS,
    QuadraticModel,
    SignalModel,
)
from l1forms.utils.typing import Array, Matrix

MAX_NORM_RATIO = 1e3  # among columns that share rows of X
MIN_PIVOT_PRIORITY = 1e-2  # the scale of the column of minimum norm; that of maximum norm gets 1
MIN_NULL_COMPONENT = 1e-12  # of a unit-scaled column in a random null vector; a smaller one is rounding error
MIN_ITERATIVE_NULL_COMPONENT = 1e-6  # likewise, if conjugate gradients find the null vector


def build_spanning_rows(quadratic: QuadraticModel, columns: Array) -> Matrix:
    """Return a sparse E such that E b determines the centered X b while only `columns` of b vary."""
    design = quadratic.design
    if isinstance(quadratic, SignalModel):
        return _select_data_rows(design, columns)
    if reduction := quadratic.find_cheap_reduction():
        return reduction.combinations
    columns = columns[design.column_norms[columns] > 0]
    contrasts, columns = _build_contrasts(design, columns)
    independent_mask = _find_independent_columns(quadratic, columns)
    blocks = [SubsetBasis(columns[independent_mask], design.p).matrix.T]
    dependent_columns = columns[~independent_mask]
    if len(dependent_columns):
        norms = design.column_norms[dependent_columns]
        has_mixed_units = (
            can_analyze_columns(quadratic, len(columns)) and norms.max() > MAX_NORM_RATIO * norms.min()
        )
        build_rows = _build_echelon_rows if has_mixed_units else _select_data_rows
        blocks.append(build_rows(design, dependent_columns))
    rows = sp.vstack(blocks, format="csr")
    return restrict_rows(rows, Basis(contrasts)) if design.factor_columns else rows


def can_analyze_columns(quadratic: QuadraticModel, column_count: int) -> bool:
    """Return whether the dependencies among `column_count` columns are found by a dense factorization."""
    return 0 < column_count <= min(max(quadratic.design.n, MAX_FULL_GRAM_COLUMNS), MAX_DENSE_FACE_DIMENSION)


def _build_contrasts(design: DesignMatrix, columns: Array) -> tuple[Matrix, Array]:
    """Return T with X T = X, whose rows are zero at the reference levels, and `columns` without those."""
    levels_by_factor = [levels[design.column_norms[levels] > 0] for levels in design.factor_columns]
    complete_factors = [
        levels for levels in levels_by_factor if len(levels) and np.isin(levels, columns).all()
    ]
    # Without an intercept, the first factor's indicators replace the constant column.
    constant_levels = (
        complete_factors.pop(0) if complete_factors and not design.has_intercept else columns[:0]
    )
    contrasts = sp.eye_array(design.p, format="csr")
    for levels in complete_factors:
        reference = levels[design.column_norms[levels].argmax()]
        rows = np.append(levels, constant_levels)
        values = np.repeat([-1.0, 1.0], [len(levels), len(constant_levels)])
        contrasts += build_csr(values, rows, np.full(len(rows), reference), contrasts.shape)
        columns = columns[columns != reference]
    return contrasts, columns


def _find_independent_columns(quadratic: QuadraticModel, columns: Array) -> Array:
    """Return the mask of `columns` that are in no linear dependency. It is all False if they are too many."""
    design = quadratic.design
    is_tall_table = bool(design.factor_columns) and 0 < len(columns) <= design.n
    is_direct = is_tall_table or can_analyze_columns(quadratic, len(columns))
    if not (is_direct or (design.is_sparse and 0 < len(columns) < design.p)):
        return np.zeros(len(columns), bool)
    basis = SubsetBasis(columns, design.p)
    factorization = quadratic.factorize_hessian(basis)
    norms = design.column_norms[columns]
    probe = np.random.default_rng(0).standard_normal(len(columns))
    if not is_direct:  # conjugate gradients converge quickly only for a right-hand side in the range
        product = design.rmatvec(design.matvec(basis.matvec(probe / norms)))[columns]
        return np.abs(probe - norms * factorization.solve(product)) <= MIN_ITERATIVE_NULL_COMPONENT
    if not factorization.is_singular():
        return np.ones(len(columns), bool)
    assert factorization.project_null_space is not None
    return np.abs(factorization.project_null_space(probe * norms)) <= MIN_NULL_COMPONENT * norms


def _build_echelon_rows(design: DesignMatrix, columns: Array) -> Matrix:
    """Return the reduced row echelon form of X at `columns`, by pivoted QR of the scaled columns.

    Pivoting favors the columns of large norm, so that each of them is in one row only.
    """
    norms = design.column_norms[columns]
    priorities = np.geomspace(MIN_PIVOT_PRIORITY, 1, len(columns))[norms.argsort().argsort()]
    scaled = design.whiten_columns(design.matrix[:, columns]) * (priorities / norms)
    R, order = qr(scaled, mode="r", pivoting=True, check_finite=False)
    R = R[: len(columns)] / priorities[order]
    rank = np.count_nonzero(np.minimum.accumulate(np.abs(R.diagonal())) > RANK_TOLERANCE)
    rows = np.hstack([np.eye(rank), solve_triangular(R[:rank, :rank], R[:rank, rank:])])
    rows[np.abs(rows) <= RANK_TOLERANCE] = 0.0
    rows *= norms[order] / norms[order[:rank], None]
    return sp.csr_array(rows) @ SubsetBasis(columns[order], design.p).matrix.T


def _select_data_rows(design: DesignMatrix, columns: Array) -> Matrix:
    """Return rows of X, zero outside `columns`, that span its centered rows there."""
    rows = np.flatnonzero(design.explicit_weights)
    E = design.matrix[:, columns][rows]
    if sp.issparse(E):
        E = sp.csr_array(E)
        if design.has_intercept:  # differences of rows span the centered rows
            sparsest_row = np.diff(E.indptr).argmin()
            E = E - E[np.full(len(rows), sparsest_row)]
    else:
        if design.has_intercept:
            E -= E[0].copy()
        if len(rows) > len(columns) > 0:  # the pivot rows span the others
            E = E[lu(E, p_indices=True, check_finite=False)[0] < len(columns)]
    return sp.csr_array(E) @ SubsetBasis(columns, design.p).matrix.T
