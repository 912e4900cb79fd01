"""The loss Q = sum w l(y, eta) as a function of the coefficients, with eta = offset + center + Xc b.

The line search needs no penalty. If the step d minimizes g'd + d'H d / 2 + P(b + d), then

    g'd + P(b + d) - P(b) <= -d'H d,

so Q + P decreases by at least (1 - s) t d'H d at any step length t <= 1 whose Bregman divergence satisfies

    Q(b + t d) - Q(b) - t g'd <= s t d'H d.

P may include the indicators of the radii and constraints, and b need not be feasible.

Reference: Lee, Sun and Saunders (2014), "Proximal Newton-type methods for minimizing composite functions",
SIAM Journal on Optimization 24(3).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.problem.design import DesignMatrix, IdentityDesign
from l1forms.problem.problem import ConvexProblem
from l1forms.problem.row_table import CHUNK_ROW_COUNT, TableDesign
from l1forms.problem.smooth_losses import Huber, SmoothLoss
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

MAX_DIVERGENCE_FRACTION = 0.75  # the s above; it exceeds e - 2, the fraction that `trusted_step` can reach
STEP_ROUNDING_TOLERANCE = 256 * EPS  # of max |eta|; the divergence of a smaller step is rounding error
MAX_BACKTRACKING_STEPS = 200
MIN_TESTED_SIZE = 1e-8  # of a step; the divergence of a smaller one is mostly rounding error
MIN_SIGNAL_SLOPE = 1e-9  # of the largest entry of the gradient; see `_compute_row_relevance`
MIN_RESCALED_SIZE = 1.0  # of a step; after a smaller one, Newton's method converges quickly
MAX_GRADIENT = 1e120  # at the start; the square of a larger one could overflow


class Point(NamedTuple):
    """Coefficients, their linear predictor, and the gradient of Q.

    `derivatives` has each row's w l' and w l''. It is None for a table, whose X is smaller than they are.
    """

    coef: Array
    center: float
    eta: Array
    derivatives: tuple[Array, Array] | None
    gradient: Array
    center_gradient: float


class Step(NamedTuple):
    """The minimizer of a quadratic model. `compute_curvature` returns d'H d for the change d to it."""

    coef: Array
    center: float
    compute_curvature: Callable[[], float]


class Ray(NamedTuple):
    """The multiples a b of the coefficients b: their penalty is a * `penalty`, for a <= `max_scale`."""

    penalty: float
    max_scale: float


class Move(NamedTuple):
    """The result of a line search. `size` is the largest relative change of eta in the full step."""

    point: Point
    step_length: float
    size: float


@dataclass(frozen=True, eq=False)
class SmoothObjective:
    """The rows of a problem. The user's center is `center_origin` plus that of a `Point`."""

    design: DesignMatrix
    loss: SmoothLoss
    y: Array
    offset: Array | None
    center_origin: float
    predictor_scale: float  # a change of eta over which the curvature of the loss can change much
    response_correlations: Array | None = None  # Xc' W y, if it is known and there is no offset

    @classmethod
    def from_problem(cls, problem: ConvexProblem) -> SmoothObjective:
        """Return the objective. Huber's loss depends only on y - eta, so a large level of y is removed."""
        design = TableDesign.from_design(problem.design)
        loss = problem.loss
        y = problem.y
        assert isinstance(loss, SmoothLoss) and y is not None
        if not isinstance(loss, Huber):
            is_known = problem.offset is None and design.has_intercept and not isinstance(design, TableDesign)
            correlations = -problem.quadratic.compute_gradient(np.zeros(design.p)) if is_known else None
            return cls(design, loss, y, problem.offset, 0.0, 1.0, correlations)
        y = y if problem.offset is None else y - problem.offset
        observed = slice(None) if design.weights is None else design.weights > 0
        origin = float(np.median(y[observed])) if design.has_intercept else 0.0
        y = y - origin
        scale = min(loss.delta, float(np.abs(y[observed]).mean())) or loss.delta
        return cls(design, loss, y, None, origin, scale)

    @cached_property
    def is_signal(self) -> bool:
        """Whether each row of X selects one coefficient, so that the Hessian is diagonal."""
        design = self.design
        if isinstance(design, IdentityDesign):
            return True
        if design.has_intercept or not design.is_sparse or isinstance(design, TableDesign):
            return False
        if design.matrix.nnz != design.n:
            return False
        return bool((design.matrix.data == 1).all() and (design.matrix @ np.ones(design.p) == 1).all())

    @cached_property
    def row_products(self) -> Matrix:
        """X X', which the models of a wide X share, because it does not depend on their weights."""
        return self.design.matrix @ self.design.matrix.T

    @cached_property
    def chunks(self) -> list[slice]:
        """The rows, in consecutive chunks."""
        return [slice(start, start + CHUNK_ROW_COUNT) for start in range(0, self.design.n, CHUNK_ROW_COUNT)]

    def apply_weights(self, values: Array, rows: slice) -> Array:
        """Return w `values` on `rows`. A row of weight 0 gets 0, even if its value has overflowed."""
        if self.design.weights is None:
            return values
        weights = self.design.weights[rows]
        return weights * (values if weights.all() else np.where(weights > 0, values, 0.0))

    def compute_predictor(self, coef: Array, center: float) -> Array:
        """Return eta, as a new array."""
        eta = self.design.matvec(coef)
        eta = eta + center if eta is coef else np.add(eta, center, out=eta)
        return eta if self.offset is None else np.add(eta, self.offset, out=eta)

    def compute_value(self, eta: Array) -> float:
        """Return Q."""
        return sum(
            float(self.apply_weights(self.loss.compute_values(self.y[rows], eta[rows]), rows).sum())
            for rows in self.chunks
        )

    def compute_derivatives(self, eta: Array, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        """Return w l' and w l'' for each row. They may overwrite `out`."""
        if len(eta) <= CHUNK_ROW_COUNT:
            return self._compute_chunk_derivatives(eta, slice(None))
        slopes, curvatures = out or (np.empty(len(eta)), np.empty(len(eta)))
        for rows in self.chunks:
            slopes[rows], curvatures[rows] = self._compute_chunk_derivatives(eta, rows)
        return slopes, curvatures

    def _compute_chunk_derivatives(self, eta: Array, rows: slice) -> tuple[Array, Array]:
        first, second = self.loss.compute_derivatives(self.y[rows], eta[rows])
        return self.apply_weights(first, rows), self.apply_weights(np.asarray(second), rows)

    def get_derivatives(self, point: Point, rows: slice = slice(None)) -> tuple[Array, Array]:
        """Return w l' and w l'' on `rows`. They must not be modified."""
        if point.derivatives is None:
            return self._compute_chunk_derivatives(point.eta, rows)
        return point.derivatives[0][rows], point.derivatives[1][rows]

    def compute_gradient(self, slopes: Array, products: Array | None = None) -> tuple[Array, float]:
        """Return the gradient in b and in the center. `products` is `matrix`' `slopes`, if it is known."""
        design = self.design
        products = design.multiply_transposed(slopes) if products is None else products
        if not design.has_intercept:
            return products.copy() if products is slopes else products, 0.0
        slope_sum = float(slopes.sum())
        return products - slope_sum * design.column_means, slope_sum

    def evaluate_point(
        self, coef: Array, center: float, eta: Array | None = None, previous: Point | None = None
    ) -> Point:
        """Return the point, overwriting the arrays of `previous`. `eta` is computed if it is None."""
        eta = self.compute_predictor(coef, center) if eta is None else eta
        if not isinstance(self.design, TableDesign):
            derivatives = self.compute_derivatives(eta, previous and previous.derivatives)
            return Point(coef, center, eta, derivatives, *self.compute_gradient(derivatives[0]))
        slopes = previous.eta if previous else np.empty(len(eta))
        for rows in self.chunks:
            slopes[rows], _ = self._compute_chunk_derivatives(eta, rows)
        return Point(coef, center, eta, None, *self.compute_gradient(slopes))

    def make_initial_point(self) -> Point:
        """Return a constant fit: that of the intercept or, for a signal, of equal coefficients."""
        design = self.design
        level = self._estimate_level() if design.has_intercept or self.is_signal else 0.0
        coef = np.full(design.p, level if self.is_signal else 0.0)
        center = level if design.has_intercept else 0.0
        if self.response_correlations is not None and (y_mean := self._compute_mean(self.y)):
            # At a constant eta the slopes are affine in y, so the gradient needs no pass over X.
            eta = np.full(design.n, center)
            slopes, _ = self.loss.compute_derivatives(np.array([0.0, y_mean]), np.full(2, center))
            gradient = (slopes[1] - slopes[0]) / y_mean * self.response_correlations
            derivatives = self.compute_derivatives(eta)
            return Point(coef, center, eta, derivatives, gradient, float(derivatives[0].sum()))
        with np.errstate(over="ignore", invalid="ignore"):
            point = self.evaluate_point(coef, center)
        if (
            self.offset is not None
            and not np.abs(point.gradient).sum() + abs(point.center_gradient) < MAX_GRADIENT
        ):
            row = np.abs(self.offset).argmax()
            raise InputError(
                f"offset[{row}] is {self.offset[row]:g}, at which loss={self.loss!r} overflows. "
                "The offset is added to the linear predictor: for an exposure, pass its logarithm."
            )
        return point

    def _estimate_level(self) -> float:
        """Return a constant that, added to the offset, about reproduces the mean of y."""
        if isinstance(self.loss, Huber):
            return 0.0
        level = float(self.loss.apply_link(np.array(self._compute_mean(self.y))))
        if not np.isfinite(level):
            return 0.0
        if self.offset is None:
            return level
        if not self.loss.has_log_link:
            return level - self._compute_mean(self.offset)
        weights = self.design.weights
        max_offset = float(self.offset.max(initial=-np.inf, where=True if weights is None else weights > 0))
        exposures = self.offset - max_offset
        np.exp(np.minimum(exposures, 0.0, out=exposures), out=exposures)
        return level - max_offset - float(np.log(self._compute_mean(exposures)))

    def _compute_mean(self, values: Array) -> float:
        return float(values.mean() if self.design.weights is None else self.design.compute_mean(values))

    def search_line(self, point: Point, step: Step, ray: Ray | None = None) -> Move:
        """Move from `point` towards `step`, by backtracking. This overwrites the arrays of `point`."""
        eta = self.compute_predictor(step.coef, step.center)
        size = self._measure_change(point, eta)
        if not math.isfinite(size):
            raise SolveError("A Newton step overflowed. Rescale the columns.")
        step_length = 1.0
        curvature = None
        for attempt in range(MAX_BACKTRACKING_STEPS):
            if step_length * size <= max(self.loss.trusted_step, MIN_TESTED_SIZE):
                break
            divergence = self._compute_divergence(point.eta, eta, step_length)
            curvature = step.compute_curvature() if curvature is None else curvature
            if divergence <= MAX_DIVERGENCE_FRACTION * step_length * curvature:
                break
            if attempt == 0 and size * self.predictor_scale <= self._bound_rounding_error(eta):
                break
            step_length /= 2 if attempt < 8 else 8
        if step_length == 1:
            if ray is not None and size >= MIN_RESCALED_SIZE and self.loss.has_likelihood:
                step, eta = self._rescale_step(step, eta, ray)
            return Move(self.evaluate_point(step.coef, step.center, eta, point), 1.0, size)
        coef = point.coef + step_length * (step.coef - point.coef)
        center = point.center + step_length * (step.center - point.center)
        eta -= point.eta
        eta *= step_length
        eta += point.eta
        return Move(self.evaluate_point(coef, center, eta, point), step_length, size)

    def _bound_rounding_error(self, eta: Array) -> float:
        """Return the largest change of `eta` that may be rounding error, on the rows of positive weight."""
        observed = eta if self.design.weights is None else eta[self.design.weights > 0]
        return STEP_ROUNDING_TOLERANCE * max(observed.max(), -observed.min())

    def _rescale_step(self, step: Step, eta: Array, ray: Ray) -> tuple[Step, Array]:
        """Improve `step` by a Newton step in a common scale of its coefficients and in its center.

        That reads no column of X and keeps the zeros. It helps because the curvature of the loss at the start
        can far exceed that at the minimizer, so that the first steps are all too short.
        """
        slopes, curvatures = self.compute_derivatives(eta)
        curvature_sum = curvatures.sum()
        mean_scale = 1 / curvature_sum if self.design.has_intercept and curvature_sum else 0.0
        fitted = eta - step.center if self.offset is None else eta - step.center - self.offset
        mean = mean_scale * curvatures.dot(fitted)
        fitted -= mean
        slope = slopes.dot(fitted) + ray.penalty
        curvature = curvatures.dot(fitted * fitted)
        if not abs(slope) < curvature:  # the scale would double or change its sign
            return step, eta
        scale_change = min(float(-slope / curvature), ray.max_scale - 1)
        level_change = -mean_scale * slopes.sum()
        new_eta = eta + (scale_change * fitted + level_change)
        decrease = scale_change**2 * curvature + level_change**2 * curvature_sum
        if not self._compute_divergence(eta, new_eta, 1.0) <= MAX_DIVERGENCE_FRACTION * decrease:
            return step, eta
        center = float(step.center + level_change - scale_change * mean)
        return step._replace(coef=(1 + scale_change) * step.coef, center=center), new_eta

    def _measure_change(self, point: Point, new_eta: Array) -> float:
        """Return the largest change of eta on a row of positive weight, in units of `predictor_scale`."""
        size = 0.0
        for rows in self.chunks:
            changes = np.abs(new_eta[rows] - point.eta[rows])
            if self.is_signal and self.loss.has_likelihood:
                changes *= self._compute_row_relevance(point, new_eta, rows)
            if self.design.weights is not None:
                changes *= self.design.weights[rows] > 0
            size = changes.max(initial=size)
        return float(size) / self.predictor_scale

    def _compute_row_relevance(self, point: Point, new_eta: Array, rows: slice) -> Array | float:
        """Return 1 for each row, or less if its derivatives are negligible at both ends of the step.

        In a run of zero counts, the rounding error of the duals changes eta but not the fitted values.
        """
        threshold = MIN_SIGNAL_SLOPE * np.abs(point.gradient).max()
        if not threshold:
            return 1.0
        y = self.y[rows]
        derivatives = [self.loss.compute_derivatives(y, eta[rows]) for eta in (point.eta, new_eta)]
        magnitudes = self.apply_weights(np.abs(np.array(derivatives)).max(axis=(0, 1)), rows)
        return np.minimum(magnitudes, threshold) / threshold

    def _compute_divergence(self, old_eta: Array, new_eta: Array, step_length: float) -> float:
        total = 0.0
        with np.errstate(over="ignore", invalid="ignore"):
            for rows in self.chunks:
                change = step_length * (new_eta[rows] - old_eta[rows])
                divergences = self.loss.compute_divergences(self.y[rows], old_eta[rows], change)
                total += float(self.apply_weights(divergences, rows).sum())
        return total
