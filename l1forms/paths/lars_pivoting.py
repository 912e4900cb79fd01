"""The knots of a lasso in general position, from its Gram matrix G, by principal pivoting.

Pivoting on the support A, with H = G_AA and I the other columns, transforms G into

    S = [[-H⁻¹, H⁻¹ G_AI], [G_IA H⁻¹, G_II - G_IA H⁻¹ G_AI]].

A column that enters or leaves changes S by rank one. S is therefore stored as G - V' diag(1/pivots) V -
2 I_A, and only the pivot column is formed. One vector x0 + lam x1 contains the coefficients on the support
and the correlations of the other columns.

Reference: Goodnight (1979), "A tutorial on the SWEEP operator", The American Statistician 33(3).
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import blas

from l1forms.linalg.factorization import factorize_cholesky
from l1forms.paths.base import FastPathError
from l1forms.utils.typing import Array

KNOT_TIE_TOLERANCE = 1e-11  # knots with a smaller relative distance are tied
MIN_PIVOT = 1e-7  # squared distance of a unit column from the span of the support
ZERO_TOLERANCE = 1e-12  # for a correlation or coefficient at lam = 0, relative to the norm of y
MIN_BATCH_PIVOTS = 256  # before refactorizing, which discards rounding error and the rows of V that cancel


class KnotBatch(NamedTuple):
    """Consecutive knots. `lam` and `coefs` have one more entry, for the lam at which the batch stops."""

    lam: Array
    coefs: Array
    columns: Array  # the column that enters or leaves at each knot
    signs: Array  # its sign below that knot


def compute_knot_batch(
    gram: Array,
    correlations: Array,
    penalty_weights: Array,
    excluded_signs: Array,
    signs: Array,
    lam_start: float,
    lam_stop: float,
    y_norm: float,
) -> KnotBatch:
    """Follow the path toward `lam_stop`, from the segment that starts at `lam_start` with these `signs`.

    The columns must have unit norm. A column of penalty weight 0 is always in the support. A column
    never enters with its entry of `excluded_signs`. Raises FastPathError at a tie or a dependent column.
    """
    column_count = len(penalty_weights)
    unpenalized_mask = penalty_weights == 0
    support_mask = (signs != 0) | unpenalized_mask
    support = np.flatnonzero(support_mask)
    pivot_count = len(support)
    max_pivots = pivot_count + max(MIN_BATCH_PIVOTS, column_count)
    V = np.empty((max_pivots, column_count))
    inverse_pivots = np.ones(max_pivots)
    x0 = correlations.copy()
    x1 = np.zeros(column_count)
    if pivot_count:
        V[:pivot_count] = _pivot_on_support(
            gram, support, [(x0, correlations), (x1, -penalty_weights * signs)]
        )
    in_support = support_mask.astype(float)
    signs = np.where(support_mask, signs, excluded_signs)  # an x0 of this sign has no event
    bounds = penalty_weights * (1 - in_support)
    zero_thresholds = np.where(unpenalized_mask, np.inf, ZERO_TOLERANCE * y_norm)
    coefs = np.empty((max_pivots - pivot_count + 1, column_count))
    events: list[tuple[float, int, float]] = []
    previous_lam = lam_start
    with np.errstate(divide="ignore", invalid="ignore"):
        while True:
            event_lams = x0 / (np.copysign(bounds, x0) - x1)
            np.putmask(event_lams, np.abs(x0) - signs * x0 <= zero_thresholds, 0.0)
            j = int(event_lams.argmax())
            lam = float(event_lams[j])
            if not lam < previous_lam * (1 - KNOT_TIE_TOLERANCE):
                raise FastPathError
            is_last = lam <= lam_stop * (1 + KNOT_TIE_TOLERANCE)
            if is_last:
                lam = lam_stop
            elif pivot_count == max_pivots:  # stop inside the segment, where the next batch starts
                lam = (lam + min(previous_lam, 2 * lam)) / 2
            np.multiply(blas.daxpy(x1, x0.copy(), a=lam), in_support, out=coefs[len(events)])
            if is_last or pivot_count == max_pivots:
                break

            column = V[pivot_count]
            rows = V[:pivot_count]
            update = (rows[:, j] * inverse_pivots[:pivot_count]).dot(rows)
            np.subtract(gram[j], update, out=column)
            pivot = float(column[j] - 2 * in_support[j])
            sign = float(signs[j] * in_support[j])
            if sign:  # column j leaves the support
                coefs[len(events), j] = 0.0
                step0 = x0[j] / pivot
                step1 = x1[j] / pivot
                entry0 = -step0
                entry1 = sign * penalty_weights[j] - step1
                column[j] = pivot + 1
                signs[j] = excluded_signs[j]
                in_support[j] = 0.0
                bounds[j] = penalty_weights[j]
            elif pivot > MIN_PIVOT:  # column j enters
                sign = 1.0 if x0[j] > 0 else -1.0
                entry0 = step0 = x0[j] / pivot
                entry1 = step1 = (x1[j] - sign * penalty_weights[j]) / pivot
                column[j] = pivot - 1
                signs[j] = sign
                in_support[j] = 1.0
                bounds[j] = 0.0
            else:
                raise FastPathError
            x0 = blas.daxpy(column, x0, a=-step0)
            x1 = blas.daxpy(column, x1, a=-step1)
            x0[j] = entry0
            x1[j] = entry1
            inverse_pivots[pivot_count] = 1 / pivot
            events.append((lam, j, signs[j] * in_support[j]))
            pivot_count += 1
            previous_lam = lam
    coefs = coefs[: len(events) + 1]
    coefs[-1, (np.abs(coefs[-1]) <= zero_thresholds) & ~unpenalized_mask] = 0.0  # `lam_stop` may be a knot
    lams, columns, new_signs = np.array(events).reshape(-1, 3).T
    return KnotBatch(np.append(lams, lam), coefs, columns.astype(np.intp), new_signs)


def _pivot_on_support(gram: Array, support: Array, systems: list[tuple[Array, Array]]) -> Array:
    """Return the rows of V for `support`, and update the x of each (x, right-hand side) in place."""
    rows = gram[support]
    cholesky = factorize_cholesky(rows[:, support], overwrite=True)
    if cholesky is None or cholesky.pivots.min() ** 2 < MIN_PIVOT:
        raise FastPathError
    for x, rhs in systems:
        solution = cholesky.solve(rhs[support])
        x -= solution @ rows
        x[support] = solution
    rows[np.arange(len(support)), support] -= 1.0
    return blas.dtrsm(1.0, cholesky.factor, rows.T, side=1, lower=True, trans_a=True, overwrite_b=True).T
