"""A model restricted to its training rows, and its error on the held-out rows."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.analysis.selection.downdating import RemovedRows, downdate_gram
from l1forms.analysis.selection.scoring import Scoring, evaluate_metric
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.canonicalize import build_constraints, canonicalize_signal, compute_column_scales
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import MIN_REDUCED_ENTRIES, QuadraticModel, SignalModel
from l1forms.problem.penalties import Penalty
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.row_table import RowTable, TableDesign, build_table_model
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

ROUNDOFF_TOLERANCE = 16 * EPS  # of a sum, relative to the magnitudes of its terms


def get_response_and_weights(canonical: CanonicalModel) -> tuple[Array, Array | None]:
    """Return the y of the loss, and the weights or None, for the user's original rows.

    For the squared loss, any offset is already subtracted from y.
    """
    problem = canonical.convex_problem
    if problem.y is not None:
        return problem.y, problem.design.weights
    quadratic = problem.quadratic
    columns = canonical.columns
    if columns.aggregated_rows is not None:
        return columns.aggregated_rows.y, columns.aggregated_rows.weights
    return columns.add_origin(quadratic.y) + quadratic.y_mean, quadratic.design.weights


class HeldOutRows:
    """The rows `test` of a model, with their `y` and `weights`."""

    def __init__(self, canonical: CanonicalModel, test: Array) -> None:
        y, weights = get_response_and_weights(canonical)
        self.test = test
        self.y = y[test]
        self.weights = np.ones(len(test)) if weights is None else weights[test]
        self._full_model = canonical
        self._has_weights = weights is not None

    def score_predictors(self, predictors: Array, scoring: Scoring | None) -> Array:
        """Return the error of each row of `predictors`: by default the mean deviance, or mean loss."""
        problem = self._full_model.convex_problem
        loss = problem.loss
        metric = None if scoring is None else scoring.metric
        if metric is None and problem.y is None:
            return 2 * (loss.compute_values(self.y, predictors) @ self.weights) / (self.weights.sum() or 1.0)
        y, weights, offset, observed = self._observed_rows
        predictors = predictors[:, observed] + offset
        if scoring is None or metric is None:
            factor = 2.0 if loss.has_likelihood else 1.0
            return (
                factor
                * np.array([loss.compute_values(y, eta) @ weights for eta in predictors])
                / weights.sum()
            )
        sample_weight = weights if self._has_weights else None
        return np.array(
            [evaluate_metric(scoring, y, loss.apply_inverse_link(eta), sample_weight) for eta in predictors]
        )

    @cached_property
    def _observed_rows(self) -> tuple[Array, Array, Array | float, Array | slice]:
        """The response, weights and offset of the held-out rows of positive weight, and their selector."""
        full_model = self._full_model
        assert full_model.response is not None
        observed = slice(None) if self.weights.all() else self.weights > 0
        rows = self.test[observed]
        offset = 0.0 if full_model.offset is None else full_model.offset[rows]
        return full_model.response[rows], self.weights[observed], offset, observed


class Fold(HeldOutRows):
    """The same model on the rows `train`, as `canonical`, and its predictions for the rows `test`.

    Centering, standardization and the pilot of adaptive weights use only the training rows, of which at least
    one must have a positive weight. A signal keeps all its points, with weight 0 on the held-out ones. The
    attributes `y` and `weights` belong to the held-out rows. Given the `removed` rows, a tall dense X may
    also keep them at weight 0, so that the Gram matrix follows from that of all rows.

    Where a constant added to y only shifts the fit, `canonical` models y minus `baseline`, its training mean.
    The minimum-norm rule then gives that mean, and not 0, to a coefficient that no training row determines.
    """

    def __init__(
        self, canonical: CanonicalModel, train: Array, test: Array, removed: RemovedRows | None = None
    ) -> None:
        y, weights = get_response_and_weights(canonical)
        train_weights = None if weights is None else weights[train]
        super().__init__(canonical, test)
        self.train = train
        self.baseline = 0.0
        self._X_test: Matrix | RowTable | None = None  # None for a signal
        weighting = canonical.adaptive_weighting
        if weighting is not None:
            canonical = weighting.remove_weights(canonical)
        direction = _find_shift_direction(canonical)
        if direction is not None:
            self.baseline = float(np.average(y[train], weights=train_weights))
            canonical = _shift_constraints(canonical, direction, self.baseline)
            y = y - self.baseline
        if isinstance(canonical.convex_problem.quadratic, SignalModel):
            self.canonical = _mask_signal(canonical, y, np.bincount(train, minlength=len(y)), weights)
        else:
            downdated = removed and self._downdate_model(canonical, y, removed)
            self.canonical = downdated or self._select_training_rows(canonical, y[train], train_weights)
        if weighting is not None:
            self.canonical, _ = weighting.apply_weights(self.canonical)

    def _select_training_rows(
        self, canonical: CanonicalModel, y: Array, weights: Array | None
    ) -> CanonicalModel:
        full_design = canonical.convex_problem.design
        if isinstance(full_design, TableDesign) and full_design.stored_matrix is None:  # a frame's table
            X, X_test = (full_design.table.select_rows(rows) for rows in (self.train, self.test))
        else:
            X, X_test = (full_design.matrix[rows] for rows in (self.train, self.test))
        shift = full_design.shift
        if (scale := canonical.columns.scale) is not None:
            constant_scales = 1 / scale[canonical.columns.kept_indices]
            deviations = compute_column_scales(X, weights, constant_scale=constant_scales)
            canonical, ratio = _restandardize_columns(canonical, deviations)
            X = _scale_columns(X, ratio)
            X_test = _scale_columns(X_test, ratio)
            shift = shift * ratio
        problem = canonical.convex_problem
        build_model = build_table_model if isinstance(X, RowTable) else QuadraticModel
        quadratic = build_model(
            X, y, weights, full_design.has_intercept, factor_columns=full_design.factor_columns
        )
        design = quadratic.design
        self._X_test = X_test
        self._center = design.shift + design.column_means  # of the rows of `matrix`, already shifted once
        if np.count_nonzero(shift):
            quadratic = quadratic.with_added_shift(shift)
        offset = None if canonical.offset is None else canonical.offset[self.train]
        problem = replace(problem, quadratic=quadratic)
        if problem.y is not None:
            problem = replace(problem, y=y, offset=offset)
        return replace(canonical, convex_problem=problem, offset=offset, response=None)

    def _downdate_model(
        self, canonical: CanonicalModel, y: Array, removed: RemovedRows
    ) -> CanonicalModel | None:
        """Return the least-squares model with weight 0 on the `removed` rows, or None if that is inexact."""
        problem = canonical.convex_problem
        design = problem.design
        if problem.quadratic.column_reduction is None:
            return None  # X is ill conditioned, and the subtraction would add to the Gram matrix's error
        weights = design.explicit_weights.copy()
        weights[removed.indices] = 0.0
        weight_sum = float(weights.sum())
        means, gram = downdate_gram(design, problem.quadratic.gram, removed, weight_sum)
        norms = np.sqrt(np.maximum(gram.diagonal(), 0.0)) * (design.column_norms > 0)
        if (norms < design.column_norms / 2).any():
            return None  # the subtraction cancelled
        X = design.matrix
        X_test = removed.matrix if np.array_equal(removed.indices, self.test) else X[self.test]
        ratio = np.ones(design.p)
        if canonical.columns.scale is not None:
            canonical, ratio = _restandardize_columns(
                canonical, np.where(norms > 0, norms / weight_sum**0.5, 1.0)
            )
            X = X * ratio
            X_test = X_test * ratio
            gram *= np.outer(ratio, ratio)
        design = replace(
            design,
            stored_matrix=X,
            weights=weights,
            weight_sum=weight_sum,
            shift=design.shift * ratio,
            column_means=means * ratio,
            column_norms=norms * ratio,
            has_full_column_rank=False,
        )
        quadratic = QuadraticModel.from_design(design, y * (weights > 0))
        quadratic.cache_gram(gram)
        self._X_test = X_test
        self._center = design.column_means
        problem = replace(canonical.convex_problem, quadratic=quadratic)
        return replace(canonical, convex_problem=problem, response=None)

    def can_skip_tie_rule(self) -> bool:
        """Return whether there may be ties, but the training rows span all rows, so that none matters."""
        full_quadratic = self._full_model.convex_problem.quadratic
        # Each solve of another loss costs more than the reduction of even a small X.
        min_entry_count = MIN_REDUCED_ENTRIES if self._full_model.convex_problem.y is None else 0
        full_reduction = full_quadratic.find_cheap_reduction(min_entry_count)
        if full_reduction is not None and len(full_reduction.kept_indices) == full_quadratic.design.p:
            return False  # the fold's own factorization would cost more than it saves
        reduction = self.canonical.convex_problem.quadratic.find_cheap_reduction(min_entry_count)
        if reduction is None:
            return False
        spanning_rank = (
            full_quadratic.design.p if full_reduction is None else len(full_reduction.kept_indices)
        )
        return len(reduction.kept_indices) == spanning_rank

    def predict(self, b: Array, center: float | None = None) -> Array:
        """Return the held-out linear predictor without any offset, for canonical `b` of shape (p,) or (p, m).

        `center` is that of the optimum. The default is that of the squared loss.
        """
        if self._X_test is None:
            columns = self.canonical.columns
            indices = self.test if columns.source_indices is None else columns.source_indices[self.test]
            origin = 0.0 if columns.origin is None else columns.origin[indices]
            return (b[indices].T + origin).T + self.baseline
        if center is None:
            center = self.canonical.convex_problem.quadratic.y_mean
        return self._X_test @ b - self._center @ b + center + self.baseline

    def compute_errors(self, b: Array, center: float | None = None, scoring: Scoring | None = None) -> Array:
        """Return the held-out error of each column of `b`."""
        return self.score_predictors(self.predict(b, center).T, scoring)


def _restandardize_columns(canonical: CanonicalModel, deviations: Array) -> tuple[CanonicalModel, Array]:
    """Return the model whose scales are multiplied by `deviations`, and the factors to apply to its X."""
    columns = canonical.columns
    problem = canonical.convex_problem
    assert columns.scale is not None
    full_scale = columns.scale[columns.kept_indices]
    scale = np.ones(columns.count)
    scale[columns.kept_indices] = full_scale * deviations
    for factor in columns.factors:
        scale[factor.span] = 1.0
    ratio = full_scale / scale[columns.kept_indices]
    if problem.constraints is not None:
        A, lower, upper = problem.constraints.get_user_block()  # the others act on standardized coefficients
        constraints = build_constraints([(_scale_columns(A, ratio), lower, upper)], problem.penalties)
        problem = replace(problem, constraints=constraints)
    return replace(canonical, convex_problem=problem, columns=replace(columns, scale=scale)), ratio


def _scale_columns(matrix: Matrix, scales: Array) -> Matrix:
    return matrix @ sp.diags_array(scales) if sp.issparse(matrix) else matrix * scales


def _find_shift_direction(canonical: CanonicalModel) -> Array | None:
    """Return canonical coefficients v with X v = 1 and D v = 0 in every term, for the squared loss alone.

    The model must have no intercept. The candidates for v are the constant vector, and the indicator of each
    factor's levels.
    """
    problem = canonical.convex_problem
    quadratic = problem.quadratic
    if quadratic.design.has_intercept or problem.y is not None:
        return None
    if canonical.columns.scale is not None and not canonical.columns.factors:
        return None  # each fold rescales the columns
    for span in [factor.span for factor in canonical.columns.factors] or [slice(None)]:
        direction = np.zeros(quadratic.design.p)
        direction[span] = 1.0
        is_constant = bool((quadratic.compute_fitted(direction) == 1).all())
        operators = (penalty.operator for penalty in problem.penalties)
        if is_constant and not any(_apply_without_roundoff(D.matrix, direction).any() for D in operators):
            return direction
    return None


def _apply_without_roundoff(matrix: Matrix, direction: Array) -> Array:
    """Return `matrix` @ `direction`, with 0 for each entry that is within its rounding error of 0."""
    product = matrix @ direction
    return np.where(np.abs(product) <= ROUNDOFF_TOLERANCE * (abs(matrix) @ direction), 0.0, product)


def _shift_constraints(canonical: CanonicalModel, direction: Array, baseline: float) -> CanonicalModel:
    """Return `canonical` with its constraints on b restated for b - `baseline` * `direction`."""
    constraints = canonical.convex_problem.constraints
    if constraints is None:
        return canonical
    shift = baseline * _apply_without_roundoff(constraints.operator.matrix, direction)
    constraints = replace(constraints, lower=constraints.lower - shift, upper=constraints.upper - shift)
    return replace(canonical, convex_problem=replace(canonical.convex_problem, constraints=constraints))


def _mask_signal(
    canonical: CanonicalModel, y: Array, train_counts: Array, weights: Array | None
) -> CanonicalModel:
    """Return the signal with each weight multiplied by the number of times that its point is trained on."""
    weights = train_counts * (1.0 if weights is None else weights)
    masked_y = np.where(weights > 0, y, y[weights.argmax()])
    problem = canonical.convex_problem
    if problem.y is not None:
        problem = replace(problem, quadratic=SignalModel(masked_y, weights), y=masked_y)
        return replace(canonical, convex_problem=problem)
    row_blocks: list[Penalty | Constraints] = [
        *expand_sums(problem.penalties),
        *filter(None, [problem.constraints]),
    ]
    quadratic, columns = canonicalize_signal(masked_y, weights, canonical.columns, row_blocks)
    return replace(canonical, convex_problem=replace(problem, quadratic=quadratic), columns=columns)
