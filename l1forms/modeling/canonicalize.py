"""Validate and copy the arguments of a model, and convert them to a `CanonicalModel`."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.modeling.builders.base import Builder
from l1forms.modeling.builders.signals import build_signal_columns, infer_interpolation, label_panel_axes
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.data import frames
from l1forms.modeling.data.aggregation import aggregate_rows
from l1forms.modeling.data.alignment import collect_row_indexes, validate_alignment
from l1forms.modeling.data.coefficient_map import CoefficientMap, read_matrix
from l1forms.modeling.data.constraints import read_constraints
from l1forms.modeling.data.interactions import cross_factors
from l1forms.modeling.terms import Term, expand_terms
from l1forms.problem.centering import remove_null_space_part
from l1forms.problem.constraints import Constraints, stack_constraints
from l1forms.problem.design import DesignMatrix
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.losses import Loss, SquaredLoss, resolve_loss
from l1forms.problem.penalties import Penalty, StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.problem import build_problem
from l1forms.problem.row_table import RowTable, build_table_model
from l1forms.problem.smooth_losses import ExponentialFamily, Huber, SmoothLoss
from l1forms.utils.arrays import EPS, to_dense
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array, Matrix
from l1forms.utils.validation import (
    to_float_array,
    validate_bool,
    validate_finite,
    validate_vector,
    validate_weights,
)

ROW_SUM_TOLERANCE = 16 * EPS  # relative to the sum of magnitudes, below which a row's entries sum to zero

type ConstraintBlock = tuple[Matrix, Any, Any]  # (A, lower, upper), for lower <= A b <= upper


@show_progress("Preparing the data", None)
def canonicalize_inputs(
    X: Any,
    y: Any,
    terms: Sequence[Term],
    *,
    intercept: Any,
    loss: str | Loss,
    sample_weight: Any,
    offset: Any,
    standardize: Any,
    constraints: Any,
    interactions: Any = None,
) -> CanonicalModel:
    """Return the canonical model for the arguments of `Model`. Raise InputError if one is invalid."""
    intercept = X is not None if intercept is None else validate_bool("intercept", intercept)
    standardize = validate_bool("standardize", standardize)
    loss, loss_scale = resolve_loss(loss)
    is_squared = isinstance(loss, SquaredLoss)
    for name, values in ("y", y), ("sample_weight", sample_weight), ("offset", offset):
        frames.reject_column_name(name, values)
    builders = _collect_builders(terms)
    row_index = _validate_row_indexes(X, terms, y=y, sample_weight=sample_weight, offset=offset)

    # The data.
    user_y = y
    loss, y = loss.encode_response(y)
    y = _to_response_array(y)
    if X is None:
        if standardize:
            raise InputError("standardize=True needs columns to scale, but X is None. Omit it.")
        cross_factors((), interactions)  # raises unless there are none
        columns = build_signal_columns(y.shape, row_index, builders)
        columns = label_panel_axes(columns, user_y, builders)
        if y.ndim > 1:
            sample_weight = _flatten_pixels("sample_weight", sample_weight, y.shape)
            offset = _flatten_pixels("offset", offset, y.shape)
            y = y.ravel()
    y, weights = _validate_response_and_weights(y, sample_weight, loss, is_signal=X is None)
    response = y
    if offset is not None:
        offset = validate_offset(offset, len(y))
        y = y - offset if is_squared else y
    if X is not None:
        X, columns = _read_design_matrix(X, len(y), interactions, isinstance(loss, SmoothLoss))
    for builder in builders:
        columns = builder.update_columns(columns)
    unscaled = None  # the copy of X that gives the scales, which also serves the model if it has every column
    if standardize and intercept and not columns.factors:
        unscaled = QuadraticModel(X, y, weights, intercept)
        columns = replace(columns, scale=_compute_deviations(unscaled.design, 1.0))
    elif standardize:
        columns = replace(columns, scale=compute_column_scales(X, weights, columns))

    # The penalties and constraints.
    penalties = _bind_terms(terms, columns)
    if columns.axis:
        operators = [penalty.operator for penalty in expand_sums(penalties)]
        columns = replace(columns, axis=infer_interpolation(columns.axis, builders, operators))
    blocks = [] if constraints is None else read_constraints(constraints, columns.count)
    if columns.factors:
        restricted_rows = _stack_penalty_and_constraint_rows(columns, penalties, blocks)
        columns = _fix_reference_levels(columns, X, weights, restricted_rows, intercept)
        if columns.source_indices is not None:
            penalties = _bind_terms(terms, columns)
    blocks = [(columns.to_canonical_matrix(A), lower, upper) for A, lower, upper in blocks]
    constraints = build_constraints(blocks, penalties)

    # The loss.
    row_blocks = [*expand_sums(penalties), *filter(None, [constraints])]
    if X is None and not intercept and is_squared:
        quadratic, columns = canonicalize_signal(y, weights, columns, row_blocks)
    elif X is None and not intercept and columns.source_indices is None:
        if isinstance(loss, Huber):  # a function of y - eta, like the squared loss
            _, columns = canonicalize_signal(
                y if offset is None else y - offset, weights, columns, row_blocks
            )
            y = y if columns.origin is None else y - columns.origin
        quadratic = SignalModel(y, weights)
    elif unscaled is not None and columns.scale is not None and columns.source_indices is None:
        quadratic = unscaled.divide_columns(columns.scale)
    elif isinstance(X, RowTable):
        X = X if columns.scale is None else X * (1 / columns.scale)
        X = X.select_columns(columns.kept_indices)
        quadratic = build_table_model(X, y, weights, intercept, _find_factor_columns(columns))
    else:
        X = sp.eye_array(len(y), format="csr") if X is None else X
        X = columns.to_canonical_matrix(X)
        quadratic = QuadraticModel(
            X,
            y,
            weights,
            intercept,
            factor_columns=_find_factor_columns(columns),
            may_compile=any(isinstance(term, StructuredPenalty) and term.has_kink for term in penalties),
        )
    problem = build_problem(
        quadratic, penalties, constraints, loss, y, offset, columns.name_changed_coefficients
    )
    return CanonicalModel(problem, columns, loss_scale, offset, row_index, response)


def _find_factor_columns(columns: CoefficientMap) -> tuple[Array, ...]:
    """Return the canonical columns of each factor that has no level fixed at 0."""
    source = np.arange(columns.count) if columns.source_indices is None else columns.source_indices
    return tuple(source[factor.span] for factor in columns.factors if source[factor.span].min() >= 0)


def _bind_terms(terms: Sequence[Term], columns: CoefficientMap) -> tuple[Penalty, ...]:
    return tuple(term.bind(columns) for term in terms)


def build_constraints(blocks: Sequence[ConstraintBlock], penalties: Sequence[Penalty]) -> Constraints | None:
    """Stack `blocks`, followed by the penalties' rows of infinite weight as equality constraints."""
    fixed_rows = [
        penalty.operator.matrix[np.flatnonzero(penalty.fixed_mask)]
        for penalty in penalties
        if penalty.fixed_mask is not None
    ]
    constraints = stack_constraints([*blocks, *((A, 0.0, 0.0) for A in fixed_rows)])
    return constraints and replace(constraints, fixed_row_count=sum(A.shape[0] for A in fixed_rows))


def validate_offset(offset: Any, row_count: int) -> Array:
    """Return `offset` as a vector of length `row_count`. A scalar is broadcast."""
    if isinstance(offset, np.ndarray):
        offset = offset[()]  # unwraps a 0-d array
    if isinstance(offset, Real):
        offset = np.full(row_count, offset)
    return validate_vector("offset", offset, row_count)


def canonicalize_signal(
    y: Array, weights: Array | None, columns: CoefficientMap, row_blocks: Sequence[Penalty | Constraints]
) -> tuple[QuadraticModel, CoefficientMap]:
    """Return the loss for X = I, and its coefficient map.

    The rows are sorted and aggregated by position. A large component of y in the common null space of
    `row_blocks` is subtracted, and becomes the map's `origin`.
    """
    quadratic = SignalModel(y, weights)
    aggregated_rows = None
    if columns.source_indices is not None:
        quadratic, aggregated_rows = aggregate_rows(
            y, weights, columns.source_indices, columns.canonical_count
        )
    quadratic, origin = remove_null_space_part(quadratic, [block.operator for block in row_blocks])
    return quadratic, replace(columns, aggregated_rows=aggregated_rows, origin=origin)


def compute_column_scales(
    X: Matrix, weights: Array | None, columns: CoefficientMap | None = None, constant_scale: Any = 1.0
) -> Array:
    """Return each column's standard deviation, with divisor n.

    A constant column gets `constant_scale`, and an indicator of one of the factors in `columns` gets 1.
    """
    if isinstance(X, RowTable):
        scale = np.ones(X.shape[1])
        if len(indices := X.numeric_indices):
            constant_scales = np.broadcast_to(constant_scale, len(scale))[indices]
            scale[indices] = compute_column_scales(X.values.T, weights, constant_scale=constant_scales)
        return scale
    design = QuadraticModel(X, np.zeros(X.shape[0]), weights, intercept=True).design
    scale = _compute_deviations(design, constant_scale)
    for factor in columns.factors if columns else ():
        scale[factor.span] = 1.0
    return scale


def _compute_deviations(design: DesignMatrix, constant_scale: Any) -> Array:
    return np.where(design.column_norms > 0, design.column_norms / np.sqrt(design.weight_sum), constant_scale)


def _to_response_array(y: Any) -> Array:
    if type(y) is not np.ndarray or y.dtype != float:
        y = to_dense(to_float_array("y", y))
    if y.size == 0:
        raise InputError("y has no rows. Pass at least one observation.")
    return y


def _collect_builders(terms: Sequence[Term]) -> list[Builder]:
    return [builder for term in expand_terms(terms) if term.D for builder in term.D.leaf_builders]


def _validate_row_indexes(X: Any, terms: Sequence[Term], **arguments: Any) -> Any:
    """Return the common pandas index of X and the other per-row `arguments`, or None."""
    indexes = collect_row_indexes(X=X, **arguments)
    if X is None:  # a signal has a coefficient for each row
        sources: list[Term | Builder] = [*expand_terms(terms), *_collect_builders(terms)]
        for source in sources:
            indexes |= source.coefficient_indexes
            validate_alignment(indexes)  # before the next source overwrites a name
        images = {name: values for name, values in arguments.items() if name in indexes and values.ndim == 2}
        column_labels = {name: image.columns for name, image in images.items() if image.shape[1] > 1}
        validate_alignment(column_labels, attribute="columns")
    return validate_alignment(indexes)


def _flatten_pixels(name: str, values: Any, image_shape: tuple[int, ...]) -> Any:
    """Return a per-pixel argument as a vector. None and a scalar are returned unchanged."""
    if values is None or isinstance(values, Real):
        return values
    values = to_dense(to_float_array(name, values))
    if values.ndim > 1 and values.shape != image_shape:
        raise InputError(
            f"{name} has shape {values.shape} but y has shape {image_shape}. Pass one value per pixel."
        )
    return values.ravel()


def find_missing_responses(y: Array, loss: Loss) -> Array:
    """Return the mask of NaN, and of any 0 outside the loss's domain, such as the mean size of no claims."""
    if isinstance(loss, ExponentialFamily) and not loss.is_in_domain(np.zeros(1))[0]:
        return np.isnan(y) | (y == 0)
    return np.isnan(y)


def _validate_response_and_weights(
    y: Array, weights: Any, loss: Loss, *, is_signal: bool
) -> tuple[Array, Array | None]:
    """Return copies of y and its weights. A missing y of weight 0 is replaced by an observed value."""
    if weights is not None and y.ndim:
        weights = validate_weights("sample_weight", weights, len(y))
        if not weights.any():
            raise InputError("sample_weight is zero in every row. Pass at least one positive weight.")
        if y.size == len(weights):
            missing_mask = find_missing_responses(y.ravel(), loss) & (weights == 0)
            if missing_mask.any():
                y = np.where(missing_mask, np.nan_to_num(y.ravel()[weights.argmax()]), y.ravel())
    if is_signal:
        validate_finite("y", y, "Replace it or, to mark a gap, leave it NaN with a sample_weight of 0.")
    return loss.validate_response(y), weights


def _read_design_matrix(
    X: Any, row_count: int, interactions: Any, allow_table: bool
) -> tuple[Matrix, CoefficientMap]:
    X, columns = read_matrix(X, interactions, allow_table=allow_table)
    if X.shape[0] != row_count:
        raise InputError(
            f"X has {X.shape[0]} rows but y has {row_count}. Pass one row of X for each value of y."
        )
    if X.shape[1] == 0:
        raise InputError("X has no columns. Pass at least one.")
    return X, columns


def _stack_penalty_and_constraint_rows(
    columns: CoefficientMap, penalties: Sequence[Penalty], blocks: Sequence[ConstraintBlock]
) -> Matrix:
    """Return the rows of every penalty, and the constraint rows that have a finite bound."""
    matrices = [sp.csr_array((0, columns.count)), *(penalty.operator.matrix for penalty in penalties)]
    for A, lower, upper in blocks:
        has_finite_bound = np.broadcast_to(np.isfinite(lower) | np.isfinite(upper), A.shape[0])
        matrices.append(sp.csr_array(A)[np.flatnonzero(has_finite_bound)])
    return sp.vstack(matrices, "csr")


def _fix_reference_levels(
    columns: CoefficientMap, X: Matrix, weights: Array | None, rows: Matrix, has_intercept: bool
) -> CoefficientMap:
    """Fix a factor's first identified level at 0 if its levels are identified only up to a common shift.

    That is so if the model has an intercept and the shift is in the null space of `rows`, the penalty and
    constraint rows. A level that occurs in neither X nor `rows` is recorded as unidentified.
    """
    factor_ids = np.zeros(columns.count, np.intp)  # 0 for a numeric column
    for factor_id, factor in enumerate(columns.factors, 1):
        factor_ids[factor.span] = factor_id
    abs_rows = abs(rows)
    column_sums = (np.ones(X.shape[0]) if weights is None else weights) @ X
    is_unidentified = (abs_rows.sum(axis=0) == 0) & (column_sums == 0) & (factor_ids > 0)

    shifts = sp.csr_array((np.ones(columns.count), factor_ids, np.arange(columns.count + 1)))
    changed_row_counts = (abs(rows @ shifts) > ROW_SUM_TOLERANCE * (abs_rows @ shifts)).sum(axis=0)
    is_kept = np.ones(columns.count, bool)
    for factor, changed_row_count in zip(columns.factors, changed_row_counts[1:]):
        reference_index = factor.start + is_unidentified[factor.span].argmin()
        is_kept[reference_index] = changed_row_count > 0 or not has_intercept
    source_indices = None
    if is_kept.any() and not is_kept.all():
        source_indices = np.where(is_kept, np.cumsum(is_kept) - 1, -1)
    unidentified_indices = tuple(np.flatnonzero(is_unidentified).tolist())
    return replace(columns, source_indices=source_indices, unidentified_indices=unidentified_indices)
