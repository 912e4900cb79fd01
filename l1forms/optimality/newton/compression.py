"""The quadratic model of a tall X as a small least-squares problem with the same gradient and Hessian.

The `ColumnReduction` of the weighted design gives H = R'R, where R has exactly the null space of X. The
model's rows are R and -R, divided by sqrt(2), so that their columns have the mean 0 and a common shift of a
factor's levels is still absorbed by the intercept.
"""

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.linalg import cho_solve

from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import (
    AnchoredModel,
    Curvatures,
    LocalModel,
    build_local_model,
    center_gram,
    compute_curvatures,
    compute_hessian,
    compute_min_column_norms,
)
from l1forms.problem.column_reduction import ColumnReduction, reduce_columns
from l1forms.problem.design import DesignMatrix
from l1forms.problem.row_table import MAX_TABLE_COLUMNS, MIN_ROWS_PER_COLUMN, TableDesign
from l1forms.utils.typing import Array

MIN_DENSE_ENTRIES = 200_000  # of a dense X that is compressed
SAMPLE_STRIDE = 4
MIN_SAMPLED_LEVEL_COUNT = 100  # rows with each level
MIN_CENTERED_FRACTION = 1e-5  # of a column's sum of squares, below which centering H loses too many digits


class CompressedModel(AnchoredModel):
    """The model with the rows ±R, for the R of `reduction`."""

    reduction: ColumnReduction

    def with_anchor(self, anchor: Array, gradient: Array) -> Self:
        model = super().with_anchor(anchor, gradient)
        residuals = self.reduction.solve_transposed(gradient)
        model.y = self.design.matrix @ anchor - _stack_rows(residuals, self.design.p)
        return model

    def find_unpenalized_minimizer(self) -> Array:
        """Return the minimizer of the model alone. Its columns must be independent."""
        return self.anchor - cho_solve((self.reduction.factor, False), self.anchor_gradient)


def build_model(
    objective: SmoothObjective, point: Point, damping: float, may_sample: bool = False
) -> LocalModel:
    """Return the compressed model if X allows it, and otherwise the model on the rows.

    With `may_sample`, the Hessian of a large table may be that of a sample of its rows.
    """
    design = objective.design
    model = None
    if may_sample and isinstance(design, TableDesign) and _has_common_levels(design):
        model = _build_compressed_model(objective, point, *_sample_hessian(objective, point, damping))
        model = model and replace(model, hessian_error=MIN_SAMPLED_LEVEL_COUNT**-0.5)
    if model is None and _is_compressible(design) and not objective.is_signal:
        model = _build_compressed_model(objective, point, *compute_hessian(objective, point, damping, float))
    return model or build_local_model(objective, point, damping)


def _has_common_levels(design: TableDesign) -> bool:
    """Return whether the table has only indicators, and a sample of its rows has many of each."""
    counts = design.column_norms**2 * (design.n / design.weight_sum)
    return not len(design.table.values) and counts.min() >= SAMPLE_STRIDE * MIN_SAMPLED_LEVEL_COUNT


def _sample_hessian(
    objective: SmoothObjective, point: Point, damping: float
) -> tuple[Curvatures, DesignMatrix, Array]:
    """Like `compute_hessian` for a table, from one random row in every SAMPLE_STRIDE."""
    source = objective.design
    assert isinstance(source, TableDesign)
    curvatures = compute_curvatures(objective, point, damping)
    gram = source.table.compute_gram(curvatures.weights, SAMPLE_STRIDE)
    return curvatures, *center_gram(source, curvatures.weights, gram.diagonal(), gram)


def _is_compressible(design: DesignMatrix) -> bool:
    """Return whether X is tall and large enough that its Hessian should replace it."""
    if design.is_sparse:
        return isinstance(design, TableDesign)
    is_narrow = design.p <= min(MAX_TABLE_COLUMNS, design.n / MIN_ROWS_PER_COLUMN)
    return is_narrow and design.n * design.p >= MIN_DENSE_ENTRIES


def _build_compressed_model(
    objective: SmoothObjective, point: Point, curvatures: Curvatures, design: DesignMatrix, gram: Array
) -> LocalModel | None:
    """Return the compressed model, or None if the columns are nearly but not exactly dependent."""
    source = objective.design
    norms = design.column_norms
    mean_squares = design.weight_sum * design.column_means**2
    if ((norms > 0) & (norms**2 < MIN_CENTERED_FRACTION * mean_squares)).any():
        return None
    reduction = reduce_columns(design, gram)
    if reduction is None:
        return None
    R = reduction.build_rows()
    zeros = np.zeros(source.p)
    compressed = DesignMatrix(
        n=2 * source.p,
        p=source.p,
        stored_matrix=np.asfortranarray(_stack_rows(R, source.p)),
        is_sparse=False,
        weights=None,
        weight_sum=2.0 * source.p,
        has_intercept=source.has_intercept,
        shift=zeros,
        column_means=zeros,
        column_norms=norms,
        has_full_column_rank=len(R) == source.p,
        factor_columns=source.factor_columns,
    )
    quadratic = CompressedModel(compressed, zeros, curvatures.response_norm, point.coef, zeros.copy())
    quadratic.reduction = reduction
    quadratic.min_column_norms = compute_min_column_norms(source, design)
    quadratic.cache_gram(gram if len(R) == source.p else R.T @ R)
    quadratic.uncentered_norms = np.hypot(norms, np.sqrt(design.weight_sum) * design.column_means)
    mean_changes = design.column_means - source.column_means
    return LocalModel(quadratic, design.weight_sum, mean_changes, curvatures.term_sum).move_anchor(point)


def _stack_rows(rows: Array, row_count: int) -> Array:
    """Return `rows` and -`rows`, each padded with zeros to `row_count` rows, and divided by sqrt(2)."""
    stacked = np.zeros((2 * row_count, *rows.shape[1:]))
    stacked[: len(rows)] = rows * np.sqrt(0.5)
    stacked[row_count:] = -stacked[:row_count]
    return stacked
