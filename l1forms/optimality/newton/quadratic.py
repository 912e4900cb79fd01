"""The quadratic model of a smooth loss at a point, as a least-squares problem.

With the slopes g = w l' and the curvatures h = w l'', the model is weighted least squares with the weights h
and the working response eta - offset - g / h. The intercept is eliminated by centering X with the weights h.

A row with little curvature has a huge working response, so the model differs from a plain one in two ways.
Its gradient is the true gradient at the point plus the Hessian times the distance from it, and its tolerances
scale with the terms of the true gradient.
"""

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from l1forms.linalg.basis import Basis, SubsetBasis
from l1forms.linalg.factorization import Factorization, factorize_cholesky, replace_zeros
from l1forms.optimality.newton.objective import Point, SmoothObjective, Step
from l1forms.problem.design import DesignMatrix, IdentityDesign, build_design
from l1forms.problem.least_squares import GramBlock, QuadraticModel, SignalModel
from l1forms.utils.arrays import make_readonly
from l1forms.utils.typing import Array, Matrix

MAX_DRIFT = 0.05  # of a Hessian that is reused
MIN_DAMPING = 1e-12  # keeps the working response of a row without curvature finite
FLOAT32_REGULARIZATION = 1e-6  # relative to the diagonal; it keeps a rounded Hessian positive definite
MIN_COLUMN_NORM_FRACTION = 1e-4  # of a column's norm at the mean curvature
MAX_FLOAT32_RANGE = 1e12  # of a column's root mean square, or its reciprocal
MIN_APPROXIMATE_PIVOT = 0.1  # relative to the column's norm
MAX_CONSTANT_SPREAD = 1e-6  # the standard deviation of a column that may be constant, relative to its mean
MIN_SIGNAL_TERM = 1e-2  # of the largest entry of a signal's gradient, whose rounding error D spreads
MIN_SIGNAL_CURVATURE = 1e-3  # likewise, times the damping
MAX_SCALE_RESIDUAL = 100  # in `predictor_scale`; a larger working residual does not widen the tolerances


class Curvatures(NamedTuple):
    """The weights of a model, and the scales of the rounding errors in its gradient."""

    weights: Array
    response_norm: float  # the weighted norm of the terms of the working response
    term_sum: float  # the sum of the magnitudes of the terms of the slopes


def compute_curvatures(objective: SmoothObjective, point: Point, damping: float) -> Curvatures:
    """Return w l'', raised in each row to `damping` times a curvature that alone would give a safe step."""
    weights = np.empty(len(point.eta))
    square_sum = term_sum = 0.0
    for rows in objective.chunks:
        slopes, curvatures = objective.get_derivatives(point, rows)
        floor = objective.loss.compute_safe_curvatures(objective.y[rows], point.eta[rows], slopes)
        floor *= damping
        curvatures = np.maximum(curvatures, floor, out=weights[rows])
        magnitudes = _measure_predictor_terms(objective, point, rows)
        term_sum += curvatures.dot(magnitudes)
        magnitudes *= magnitudes
        square_sum += curvatures.dot(magnitudes)
        slopes = np.abs(slopes, out=magnitudes)
        term_sum += slopes.sum()
        min_curvatures = np.multiply(slopes, 1 / (MAX_SCALE_RESIDUAL * objective.predictor_scale), out=floor)
        square_sum += slopes.dot(divide_or_zero(slopes, np.maximum(curvatures, min_curvatures, out=floor)))
    return Curvatures(weights, float(np.sqrt(square_sum)), float(term_sum))


def _measure_predictor_terms(objective: SmoothObjective, point: Point, rows: slice) -> Array:
    """Return the magnitude of the terms of eta on `rows`."""
    magnitudes = np.abs(point.eta[rows])
    magnitudes += objective.predictor_scale
    if objective.offset is not None:
        magnitudes += np.abs(objective.offset[rows])
    return magnitudes


def divide_or_zero(numerators: Array, denominators: Array) -> Array:
    """Return the quotients, with 0 where a denominator is 0."""
    if denominators.item(denominators.argmin()) > 0:
        return numerators / denominators
    return np.divide(numerators, denominators, out=np.zeros(len(numerators)), where=denominators > 0)


class AnchoredModel(QuadraticModel):
    """A quadratic model with a given gradient at the coefficients `anchor`.

    `approximate_block` is a part of the Hessian with an error of a few percent, or None. If it is far from
    singular on a face, it shows that the minimizer is unique, and serves for the last corrections.
    `anchor_fitted` is Xc `anchor`, if it is known. `objective` is that of a model on the rows of X.
    `linear_term_sums` bounds the terms of the gradient from the rows that have a slope and no curvature.
    """

    anchor: Array
    anchor_gradient: Array
    min_column_norms: Array | float = 0.0  # see `compute_min_column_norms`
    anchor_fitted: Array | None = None
    objective: SmoothObjective | None = None
    approximate_block: GramBlock | None = None
    linear_term_sums: Array | float = 0.0
    _latest: tuple[Array, Array] | None = None

    def __init__(self, design: DesignMatrix, y: Array, y_norm: float, anchor: Array, gradient: Array) -> None:
        self.design = design
        self.y = y
        self.y_mean = 0.0
        self.y_norm = y_norm
        self.anchor = anchor
        self.anchor_gradient = make_readonly(gradient)

    @cached_property
    def uncentered_norms(self) -> Array:
        design = self.design
        return np.sqrt(design.column_norms**2 + design.weight_sum * design.column_means**2)

    @cached_property
    def _positive_column_norms(self) -> Array:
        return np.maximum(super()._positive_column_norms, self.min_column_norms)

    def with_anchor(self, anchor: Array, gradient: Array) -> Self:
        """Return the model with the same Hessian and this gradient, for an `anchor` close to the old one."""
        model = copy(self)
        model.anchor = anchor
        model.anchor_gradient = make_readonly(gradient)
        model.anchor_fitted = model._latest = None
        return model

    @cached_property
    def row_gram(self) -> Array:
        design = self.design
        if self.objective is None or design.matrix is not self.objective.design.matrix:
            return design.compute_row_gram(design.matrix)
        return design.whiten_row_products(self.objective.row_products)

    def claim_single_precision(self) -> bool:
        """The exact Gram matrix of a wide X's rows costs less than an approximate one, given X X'."""
        return not self.prefers_rows(self.design.p) and super().claim_single_precision()

    def compute_fitted(self, b: Array) -> Array:
        if self.anchor_fitted is not None and np.array_equal(b, self.anchor):
            return self.anchor_fitted.copy()
        return super().compute_fitted(b)

    def compute_curvature(self, change: Array) -> float:
        """Return d'H d for d = `change`, from the rows, so that a part in X's null space does not cancel."""
        return self.design.compute_product_norm(change) ** 2

    def compute_gradient(self, b: Array) -> Array:
        latest = self._latest
        if latest is not None and np.array_equal(latest[0], b):
            return latest[1]
        change = b - self.anchor
        if not change.any():
            return self.anchor_gradient
        design = self.design
        gradient = make_readonly(
            self.anchor_gradient + design.rmatvec(design.center_values(design.matvec(change)))
        )
        self._latest = b.copy(), gradient
        return gradient

    def factorize_hessian(self, basis: Basis, C: Matrix | None = None) -> Factorization:
        block = self.approximate_block
        if (
            block
            and C is None
            and isinstance(basis, SubsetBasis)
            and basis.shape[1]
            and np.isin(basis.index, block.index).all()
        ):
            min_pivots = MIN_APPROXIMATE_PIVOT * self.uncentered_norms[basis.index]
            cholesky = factorize_cholesky(
                block.get_submatrix(basis.index), overwrite=True, min_pivot=min_pivots
            )
            if cholesky is not None:
                return Factorization(cholesky.solve, lambda: False)
        return super().factorize_hessian(basis, C)

    def compute_gradient_scale(self, b: Array) -> Array:
        """Use the uncentered norms: X is stored for the user's weights, and not shifted for these."""
        norms = self.uncentered_norms
        return norms * (self.y_norm + norms @ np.abs(b)) + self.linear_term_sums


class GramModel(AnchoredModel):
    """A model that has its Hessian and no response, for a solver that reads only the Hessian."""

    def compute_curvature(self, change: Array) -> float:
        return float(change @ self.gram @ change)


class AnchoredSignalModel(AnchoredModel, SignalModel):
    """The model of a signal. `term_sums` has the magnitude of the terms of each entry of the gradient."""

    term_sums: Array

    def compute_gradient(self, b: Array) -> Array:
        return self.anchor_gradient + self.design.apply_weights(b - self.anchor)

    def compute_gradient_scale(self, b: Array) -> Array:
        return self.term_sums + self.compute_coefficient_scale(b)[0] * self.design.explicit_weights


@dataclass(frozen=True, eq=False)
class LocalModel:
    """A quadratic model in b, with what the elimination of the intercept removed from it.

    Attributes
    ----------
    quadratic
        The model, minimized over the intercept.
    curvature_sum
        sum h, the curvature in the center.
    mean_changes
        The column means under the weights h minus those under the user's weights, or 0 without an intercept.
    term_sum
        The sum of the magnitudes of the terms of the gradient in the center.
    max_drift
        The relative error of the Hessian up to which further steps use it. It is negative if `move_anchor`
        gives no model that the solvers accept: they read y, except through the Hessian.
    hessian_error
        The relative error of a Hessian that is estimated from a sample.
    """

    quadratic: AnchoredModel
    curvature_sum: float
    mean_changes: Array | float
    term_sum: float
    max_drift: float = MAX_DRIFT
    hessian_error: float = 0.0

    def move_anchor(self, point: Point) -> LocalModel:
        """Return the model with the same Hessian, and the true gradient at `point`."""
        return replace(self, quadratic=self.quadratic.with_anchor(point.coef, self.reduce_gradient(point)))

    def reduce_gradient(self, point: Point) -> Array:
        """Return the gradient in b at `point`, along the changes of b that keep the mean of eta under h."""
        return point.gradient - point.center_gradient * self.mean_changes

    def build_step(self, point: Point, coef: Array) -> Step:
        """Return the step from `point`, which is the model's anchor, to `coef` and its best center."""
        change = coef - point.coef
        level_change = -point.center_gradient / self.curvature_sum if point.center_gradient else 0.0
        center = point.center + level_change - float((self.mean_changes * change).sum())
        level_curvature = -level_change * point.center_gradient
        return Step(coef, center, lambda: self.quadratic.compute_curvature(change) + level_curvature)


def build_local_model(objective: SmoothObjective, point: Point, damping: float) -> LocalModel:
    """Return the model on the rows of the data. It shares X, unless some rows have no curvature at all."""
    curvatures = compute_curvatures(objective, point, damping)
    if objective.is_signal:
        return _build_signal_model(objective, point, curvatures, damping)
    model = build_row_model(objective, point, curvatures, objective.design.with_weights(curvatures.weights))
    quadratic = model.quadratic
    design = quadratic.design
    if not damping and _has_constant_column(design):  # a shifted copy makes that column exactly 0
        quadratic.design, _ = build_design(
            design.matrix, quadratic.y, curvatures.weights, True, factor_columns=design.factor_columns
        )
    return model


def build_row_model(
    objective: SmoothObjective, point: Point, curvatures: Curvatures, design: DesignMatrix
) -> LocalModel:
    """Like `build_anchored_model`, with the working response."""
    model = build_anchored_model(objective, point, curvatures, design, max_drift=-1.0)
    fitted = point.eta if objective.offset is None else point.eta - objective.offset
    slopes, _ = objective.get_derivatives(point)
    model.quadratic.y = design.center_values(fitted - divide_or_zero(slopes, curvatures.weights))
    model.quadratic.objective = objective
    model.quadratic.anchor_fitted = design.center_values(fitted)
    return model


def build_anchored_model(
    objective: SmoothObjective,
    point: Point,
    curvatures: Curvatures,
    design: DesignMatrix,
    model_type: type[AnchoredModel] = AnchoredModel,
    max_drift: float = MAX_DRIFT,
) -> LocalModel:
    """Return the model at `point` with no response, for the `design` whose weights are `curvatures`."""
    mean_changes = design.column_means - objective.design.column_means
    gradient = point.gradient - point.center_gradient * mean_changes
    quadratic = model_type(design, np.empty(0), curvatures.response_norm, point.coef, gradient)
    quadratic.min_column_norms = compute_min_column_norms(objective.design, design)
    return LocalModel(quadratic, design.weight_sum, mean_changes, curvatures.term_sum, max_drift)


def compute_min_column_norms(source: DesignMatrix, design: DesignMatrix) -> Array:
    """Return a lower bound on each norm that scales a coefficient's error. `design` reweights `source`.

    A column whose rows are fitted exactly has almost no curvature. Without a bound, its coefficient's
    allowance would exceed the entries of D b, and the tests of their signs would be vacuous.
    """
    return MIN_COLUMN_NORM_FRACTION * (design.weight_sum / source.weight_sum) ** 0.5 * source.column_norms


def _has_constant_column(design: DesignMatrix) -> bool:
    """Return whether a column's centered norm is the rounding error of its mean."""
    mean_norms = np.sqrt(design.weight_sum) * np.abs(design.column_means)
    return bool(((design.column_norms > 0) & (design.column_norms < MAX_CONSTANT_SPREAD * mean_norms)).any())


def fits_float32(design: DesignMatrix) -> bool:
    """Return whether X is dense, and the products of its entries are within the range of float32."""
    scales = replace_zeros(design.column_norms) / np.sqrt(design.weight_sum)
    return not design.is_sparse and scales.min() > 1 / MAX_FLOAT32_RANGE and scales.max() < MAX_FLOAT32_RANGE


def compute_hessian(
    objective: SmoothObjective, point: Point, damping: float, dtype: type
) -> tuple[Curvatures, DesignMatrix, Array]:
    """Return the curvatures, the design with those weights, and its Gram matrix, summed in `dtype`."""
    curvatures = compute_curvatures(objective, point, damping)
    sums, gram = objective.design.compute_moments(curvatures.weights, dtype)
    if dtype is not float:
        gram.flat[:: len(gram) + 1] *= 1 + FLOAT32_REGULARIZATION
    return curvatures, *center_gram(objective.design, curvatures.weights, sums, gram)


def center_gram(source: DesignMatrix, weights: Array, sums: Array, gram: Array) -> tuple[DesignMatrix, Array]:
    """Return `source` with `weights`, and its centered Gram matrix, from X'w = `sums` and X'WX = `gram`."""
    design = source.with_weights(weights, (sums, gram.diagonal()))
    centered = np.dot(sums[:, None], -design.column_means[None])  # faster than `np.outer`
    centered += gram
    if np.count_nonzero(design.column_norms) < design.p:
        is_constant = design.column_norms == 0
        centered[is_constant] = centered[:, is_constant] = 0.0
    return design, centered


def build_gram_model(
    objective: SmoothObjective, point: Point, curvatures: Curvatures, design: DesignMatrix, gram: Array
) -> LocalModel:
    """Return the `GramModel` for a result like that of `compute_hessian`."""
    model = build_anchored_model(objective, point, curvatures, design, GramModel)
    model.quadratic.cache_gram(gram)
    return model


def _build_signal_model(
    objective: SmoothObjective, point: Point, curvatures: Curvatures, damping: float
) -> LocalModel:
    """Sum the rows at each position, so that the model is again a signal.

    In a run of zero counts, a trend can take the slopes and curvatures down to 1e-300. The duals link these
    positions to the others, so both get a lower bound relative to the largest entry of the gradient.
    """
    sum_by_position = objective.design.multiply_transposed
    is_observed = objective.design.column_norms > 0
    min_terms = np.abs(point.gradient).max() * is_observed
    min_weights = MIN_SIGNAL_CURVATURE * damping / objective.predictor_scale * min_terms
    weights = np.maximum(sum_by_position(curvatures.weights), min_weights)
    quadratic = AnchoredSignalModel(
        IdentityDesign.from_weights(len(weights), weights),
        point.coef - divide_or_zero(point.gradient, weights),
        curvatures.response_norm,
        point.coef,
        point.gradient,
    )
    magnitudes = _measure_predictor_terms(objective, point, slice(None))
    slopes, _ = objective.get_derivatives(point)
    term_sums = sum_by_position(curvatures.weights * magnitudes + np.abs(slopes))
    quadratic.term_sums = np.maximum(term_sums, MIN_SIGNAL_TERM * min_terms)
    quadratic._max_abs_y = float(np.abs(point.coef).max() + objective.predictor_scale)
    return LocalModel(quadratic, float(weights.sum()), 0.0, 0.0, max_drift=-1.0)
