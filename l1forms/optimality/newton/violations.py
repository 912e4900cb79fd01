"""The violations of the KKT conditions of terms on the coefficients, in one pass with no temporary arrays."""

import math

import numpy as np

from l1forms.solvers.working_set.bounds import project_correlations
from l1forms.solvers.working_set.kernels import GROUP, L1, SQUARED
from l1forms.utils.jit import jit_inline, jit_no_alloc
from l1forms.utils.typing import Array


def project_gradient(gradient: Array, coef: Array, bounds: Array | None) -> Array:
    """Return `gradient`, with 0 where sign `bounds` keep a zero coefficient from descending."""
    if bounds is None:
        return gradient
    return np.where(coef == 0, -project_correlations(-gradient, bounds), gradient)


@jit_no_alloc
def measure_violations(
    gradient: Array, coef: Array, norms: Array, starts: Array, lam: Array, term_weights: Array, out: Array
) -> float:
    """Set `out` to ||soft_threshold(g, a)|| - c for each block, over the largest of its positive `norms`.

    That is negative where 0 is optimal. A block that is nonzero or has no kink gets -inf. Return the largest
    |g + a sign(b) + 2 q b + c b / ||b||| / `norms` in those blocks, except at a kink.
    """
    max_residual = 0.0
    is_separable = len(out) == len(coef)
    if is_separable:
        _measure_single_columns(gradient, coef, norms, lam, term_weights, out)
    for block in range(np.uintp(len(out))):
        if is_separable and out[block] > -np.inf:
            continue
        first = np.uintp(starts[block])
        stop = np.uintp(starts[block + np.uintp(1)])
        group_weight = _combine_weights(lam, term_weights, GROUP, first)
        coef_squares = excess_squares = scale = 0.0
        max_excess = -np.inf
        is_kept = False
        for j in range(first, stop):
            weight = _combine_weights(lam, term_weights, L1, j)
            excess = abs(gradient[j]) - weight
            max_excess = max(max_excess, excess)
            excess_squares += max(excess, 0.0) ** 2
            coef_squares += coef[j] ** 2
            scale = max(scale, norms[j])
            is_kept |= coef[j] != 0 or weight + group_weight == 0
        if not is_kept:
            excess = math.sqrt(excess_squares) if excess_squares else max_excess
            out[block] = (excess - group_weight) / scale
            continue
        out[block] = -np.inf
        group_curvature = group_weight / math.sqrt(coef_squares) if coef_squares else 0.0
        for j in range(first, stop):
            weight = _combine_weights(lam, term_weights, L1, j)
            if coef[j] != 0 or weight + group_weight == 0:
                curvature = group_curvature + 2 * _combine_weights(lam, term_weights, SQUARED, j)
                residual = gradient[j] + math.copysign(weight, coef[j]) + curvature * coef[j]
                max_residual = max(max_residual, abs(residual) / norms[j])
    return max_residual


@jit_inline
def _measure_single_columns(
    gradient: Array, coef: Array, norms: Array, lam: Array, term_weights: Array, out: Array
) -> None:
    """Set `out` as `measure_violations` does, in loops that vectorize, if each block is one column."""
    for j in range(len(out)):
        out[j] = 0.0
    for k in range(len(lam)):
        for j in range(len(out)):
            out[j] += lam[k] * (term_weights[k, L1, j] + term_weights[k, GROUP, j])
    for j in range(len(out)):
        violation = (abs(gradient[j]) - out[j]) / norms[j]
        out[j] = violation if (coef[j] == 0) & (out[j] != 0) else -np.inf


@jit_inline
def _combine_weights(lam: Array, term_weights: Array, kind: int, j: int | np.uintp) -> float:
    """Return sum_k `lam[k]` * `term_weights[k, kind, j]`."""
    total = lam[0] * term_weights[0, kind, j]
    for k in range(1, len(lam)):
        total += lam[k] * term_weights[k, kind, j]
    return total
