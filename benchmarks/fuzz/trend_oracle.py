"""KKT conditions and degrees of freedom of a trend, from a banded solve in 190-digit arithmetic.

The float64 coefficients of a long trend do not determine D b. So the oracle takes the support from the fit,
and solves (W + D' C D) b = W y - D' s itself, where W holds the sample weights and m = lam * sum(W):

    row of a squared term      C = 2 m w       s = 0
    knot of an L1 term         C = 0           s = m w sign
    zero row, or weight inf    C = 1e110       s = 0, and the row's dual is C (D b)

Error: the nonzero eigenvalues of D'D exceed 1e-70 (1e5 points, degree 5), so 1e110 enforces a zero row to
a relative 1e-40. A gap has weight 1e-30 and the fit's own value as its response, which selects among
minimizers and exerts no force at one. The condition number is thus below 1e145, which leaves 45 digits.
"""

from decimal import Decimal, localcontext
from typing import Any

import numpy as np

from .outcomes import EPSILON, TOLERANCE, require_close, require_true
from .problems import Signal

PRECISION = 190
CONSTRAINT_CURVATURE = Decimal("1e110")
GAP_WEIGHT = Decimal("1e-30")
MAX_SIGN_UPDATES = 4


def convert_to_decimal(values: np.ndarray) -> np.ndarray:
    return np.array([Decimal(value) for value in values.tolist()], dtype=object)


def estimate_dual(signal: Signal, residual: np.ndarray) -> np.ndarray:
    """Solve D'u = W r / sum(W) by cumulative sums, after projecting the polynomials out of r.

    No verdict depends on this float64 estimate: it gives a scale for lam, and initial signs.
    """
    x = signal.coordinates
    weights = signal.sample_weight
    polynomial = np.polynomial.Legendre.fit(x, residual, signal.degree, w=np.sqrt(weights))
    dual = -np.cumsum(weights * (residual - polynomial(x)) / weights.sum())[:-1]
    for order in range(1, signal.degree + 1):
        dual = -np.cumsum(dual * (x[order:] - x[:-order]) / order)[:-1]
    return dual


class TrendSystem:
    """The banded system of the module docstring. Use it within a context of PRECISION digits."""

    def __init__(self, signal: Signal, lam: float, zero_mask: np.ndarray) -> None:
        self.weights = np.where(signal.observed_mask, convert_to_decimal(signal.sample_weight), GAP_WEIGHT)
        row_weights = np.where(np.isinf(signal.penalty_weights), 1, signal.penalty_weights)
        self.dual_bounds = Decimal(lam * signal.sample_weight.sum()) * convert_to_decimal(row_weights)
        curvatures = 2 * self.dual_bounds if signal.penalty == "squared" else Decimal(0)
        curvatures = np.where(zero_mask, CONSTRAINT_CURVATURE, curvatures)
        # stencil[i, j] is D[i, i + j]
        x = convert_to_decimal(signal.coordinates)
        self.stencil = np.tile(np.array([Decimal(-1), Decimal(1)]), (len(x) - 1, 1))
        for order in range(1, signal.degree + 1):
            scaled = self.stencil * (order / (x[order:] - x[:-order]))[:, None]
            self.stencil = np.pad(scaled[1:], ((0, 0), (1, 0)))
            self.stencil[:, :-1] -= scaled[:-1]
        # band[i, j] is (D' C D)[i, i + j]
        row_count, width = self.stencil.shape
        self.band = np.full((len(x), width), Decimal(0))
        for first in range(width):
            weighted_column = curvatures * self.stencil[:, first]
            products = weighted_column[:, None] * self.stencil[:, first:]
            self.band[first : first + row_count, : width - first] += products
        self.factor = self.factorize_matrix(self.weights)

    def factorize_matrix(self, diagonal: np.ndarray) -> list[list[Decimal]]:
        """Factorize diag(diagonal) + D' C D. Row i holds pivot i, then column i of the unit lower factor."""
        band = self.band.copy()
        band[:, 0] += diagonal
        rows = band.tolist()
        width = band.shape[1]
        for index, row in enumerate(rows):
            inverse_pivot = 1 / row[0]
            for offset, target in enumerate(rows[index + 1 : index + width], 1):
                multiplier = row[offset] * inverse_pivot
                for column in range(offset, width):
                    target[column - offset] -= multiplier * row[column]
                row[offset] = multiplier
        return rows

    def solve_system(self, response: np.ndarray, signs: np.ndarray) -> np.ndarray:
        width = self.stencil.shape[1]
        right_side = self.weights * convert_to_decimal(response)
        knots = np.flatnonzero(signs)
        subgradient = self.dual_bounds[knots] * convert_to_decimal(signs[knots])
        for offset in range(width):
            right_side[knots + offset] -= self.stencil[knots, offset] * subgradient
        values = right_side.tolist() + [Decimal(0)] * width
        for index, row in enumerate(self.factor):
            for offset in range(1, width):
                values[index + offset] -= row[offset] * values[index]
        for index, row in reversed(list(enumerate(self.factor))):
            value = values[index] / row[0]
            for offset in range(1, width):
                value -= row[offset] * values[index + offset]
            values[index] = value
        return np.array(values[:-width], dtype=object)

    def apply_operator(self, coef: np.ndarray) -> np.ndarray:
        """Return D @ coef, rounded to float64 only at the end."""
        windows = np.lib.stride_tricks.sliding_window_view(coef, self.stencil.shape[1])
        return (self.stencil * windows).sum(axis=1).astype(float)


def get_zero_mask(signal: Signal, fit: Any) -> np.ndarray:
    infinite_mask = np.isinf(signal.penalty_weights)
    return infinite_mask | fit.terms[0].zero if signal.penalty == "l1" else infinite_mask


def estimate_signs(signal: Signal, fit: Any, system: TrendSystem) -> np.ndarray:
    """Return the sign of D b where float64 resolves it, and elsewhere that of the dual."""
    windows = np.lib.stride_tricks.sliding_window_view(fit.coef, signal.degree + 2)
    products = system.stencil.astype(float) * windows
    differences = products.sum(axis=1)
    is_resolved = np.abs(differences) > 1e3 * EPSILON * np.abs(products).sum(axis=1)
    return np.sign(np.where(is_resolved, differences, estimate_dual(signal, signal.y - fit.coef)))


def check_optimality(signal: Signal, fit: Any) -> None:
    """Require that the minimizer on the fit's support satisfies the KKT conditions, and equals the fit."""
    zero_mask = get_zero_mask(signal, fit)
    weights = np.where(zero_mask, 0, signal.penalty_weights)
    response = np.where(signal.observed_mask, signal.y, fit.coef)
    with localcontext(prec=PRECISION):
        system = TrendSystem(signal, fit.lam, zero_mask)
        signs = np.zeros(len(weights))
        if signal.penalty == "l1":
            signs = np.where(zero_mask, 0, estimate_signs(signal, fit, system))
        # Any signs that the solution reproduces prove optimality. Those of small weights may need an update.
        for _ in range(MAX_SIGN_UPDATES):
            coef = system.solve_system(response, signs)
            differences = system.apply_operator(coef)
            contributions = weights * np.abs(differences) ** signal.exponent
            mismatch_mask = signs * differences < 0
            has_valid_signs = contributions[mismatch_mask].sum() <= TOLERANCE * contributions.sum()
            equals_fit = np.abs(fit.fitted - coef.astype(float)).max() <= TOLERANCE * signal.y_scale
            if not mismatch_mask.any() or (has_valid_signs and equals_fit):
                break
            signs = np.where(mismatch_mask, -signs, signs)
    require_true(has_valid_signs, "a knot has the opposite sign to its dual")
    bounded_mask = zero_mask & np.isfinite(signal.penalty_weights)
    duals = float(CONSTRAINT_CURVATURE) * np.abs(differences[bounded_mask])
    ratio = np.max(duals / system.dual_bounds[bounded_mask].astype(float), initial=0)
    require_true(ratio <= 1 + TOLERANCE, f"the dual of a zero row is {ratio:.8g} times lam * weight")
    require_close("a fitted value", fit.fitted, coef.astype(float), TOLERANCE * signal.y_scale)
    require_close("norm", fit.norm, contributions.sum(), TOLERANCE * contributions.sum())


def compute_df(signal: Signal, fit: Any) -> float:
    """Return the trace of the smoother, which is the derivative of log det(t W + D' C D) at t = 1.

    A forward difference with step h has a relative error below h. Only the observed weights are scaled, so
    a direction that changes no observed value adds nothing.
    """
    zero_mask = get_zero_mask(signal, fit)
    if signal.penalty == "l1" and signal.observed_mask.all():
        return float(signal.degree + 1 + np.count_nonzero(~zero_mask))
    step = Decimal("1e-15")
    with localcontext(prec=PRECISION):
        system = TrendSystem(signal, fit.lam, zero_mask)
        perturbed = system.factorize_matrix(system.weights * np.where(signal.observed_mask, 1 + step, 1))
        return float(sum(new[0] / old[0] - 1 for new, old in zip(perturbed, system.factor)) / step)


def compute_data_norm(signal: Signal) -> float:
    """Return P(y). The sum of positive terms, each exact to float64, has a relative error below n eps."""
    with localcontext(prec=PRECISION):
        system = TrendSystem(signal, 0, np.zeros(len(signal.penalty_weights), bool))
        differences = system.apply_operator(convert_to_decimal(signal.y))
    return float(signal.penalty_weights @ np.abs(differences) ** signal.exponent)
