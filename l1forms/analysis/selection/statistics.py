"""The statistics that the selection rules use."""

import numpy as np

from l1forms.modeling.fit import Fit
from l1forms.utils.typing import Array

SCORE_TIE_TOLERANCE = 1e-9  # relative; of tied scores, the simplest model's is selected


def compute_pearson_statistic(fit: Fit) -> float:
    """Return sum w (y - mean)² / V(mean): the loss's squared derivative over its expected curvature."""
    problem = fit.canonical.convex_problem
    if problem.y is None:
        return 2 * fit.loss / fit.canonical.loss_unit
    design = problem.design
    observed = design.explicit_weights > 0
    offset = 0.0 if problem.offset is None else problem.offset
    eta = (design.matvec(fit.optimum.coef) + fit.optimum.center + offset)[observed]
    derivatives, _ = problem.loss.compute_derivatives(problem.y[observed], eta)
    _, information = problem.loss.compute_derivatives(problem.loss.apply_inverse_link(eta), eta)
    return float(design.explicit_weights[observed] @ (derivatives**2 / information))


def compute_standard_error(values: Array, weights: Array) -> Array:
    """Return sqrt(weighted variance / (K - 1)) over the K rows of `values`, or NaN for K = 1.

    This is the standard error of the weighted mean if the variance of a row is proportional to 1 / weight.
    """
    if len(values) < 2:
        return np.full(values.shape[1:], np.nan)
    with np.errstate(over="ignore", invalid="ignore"):  # an infinite value gives NaN
        deviations = values - np.average(values, axis=0, weights=weights)
        variance = np.average(deviations**2, axis=0, weights=weights)
    return np.sqrt(np.where(np.isfinite(variance), variance, np.nan) / (len(values) - 1))


def find_first_minimum(scores: Array) -> int:
    """Return the first index whose score is tied with the minimum. NaN is ignored."""
    minimum = np.nanmin(scores)
    return int(np.argmax(scores <= minimum + SCORE_TIE_TOLERANCE * abs(minimum)))
