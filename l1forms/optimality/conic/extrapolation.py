"""One-sided limits of a function that is known through inexact solves, by linear extrapolation."""

from collections.abc import Callable
from functools import cache
from itertools import pairwise

import numpy as np

from l1forms.errors import SolveError

LIMIT_STEPS = (1e-2, 1e-3, 1e-4, 1e-5, 1e-6)  # relative distances at which a one-sided limit is sampled
LIMIT_TOLERANCE = 1e-6
LAST_STEP_TOLERANCE = 1e-5  # relative; the solve at the last step is the least accurate
MIN_DIVERGENCE_RATIO = 1.05  # of the values at successive steps, for a limit that is infinite
ONE_SIDED_STEP = 1e-4  # relative; a tenth of the narrowest interval that an inexact fit reports


def extrapolate_limit(function: Callable[[float], float]) -> float:
    """Return the limit of `function` at 0 from above, by linear extrapolation from decreasing steps."""
    function = cache(function)

    def is_confirmed(estimate: float, latest_value: float) -> bool:
        """Agreeing estimates may lie on one level of a step function, so the last step must agree too."""
        try:
            distance = abs(function(LIMIT_STEPS[-1]) - estimate)
        except SolveError:
            return True
        return distance <= abs(latest_value - estimate) + LAST_STEP_TOLERANCE * abs(estimate)

    values = [function(LIMIT_STEPS[0])]
    estimates: list[float] = []
    for previous_step, step in pairwise(LIMIT_STEPS):
        try:
            values.append(function(step))
        except SolveError:
            if len(estimates) < 2:
                raise
            break
        estimates.append(values[-1] + (values[-1] - values[-2]) * step / (previous_step - step))
        change = abs(estimates[-1] - estimates[-2]) if len(estimates) > 1 else np.inf
        if change <= LIMIT_TOLERANCE * abs(estimates[-1]) and is_confirmed(estimates[-1], values[-1]):
            return estimates[-1]
    if values[-1] > MIN_DIVERGENCE_RATIO * values[-2] > 0:
        return np.inf
    index = 1 + int(np.argmin(np.abs(np.diff(estimates))))
    return estimates[index] if is_confirmed(estimates[index], values[index + 1]) else values[-1]


def estimate_one_sided_limits(function: Callable[[float], float]) -> list[float]:
    """Return the limits at 0 from above and from below of a decreasing `function`."""
    return [2 * function(step) - function(2 * step) for step in (ONE_SIDED_STEP, -ONE_SIDED_STEP)]
