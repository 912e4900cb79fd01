"""The multipliers of a sequence of radii, by secant steps on a norm that is piecewise linear in lam.

A step is exact once its two points are between the same knots. The last two points of one search give the
first step of the next.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from l1forms.problem.problem import Problem
from l1forms.solvers.multiplier_search import NormEvaluation, bisect_geometrically, find_multiplier

RADIUS_TOLERANCE = 1e-11  # relative
MAX_STEPS = 40
MAX_STEP_RATIO = 4.0  # the largest factor by which a step changes lam
MIN_LAM_RATIO = 1e-9  # to `initial_lam`; a radius that is still satisfied there has no multiplier


def estimate_lam_max(problem: Problem) -> float:
    """Return max |X'y| over the largest column sum of |D|: the lam_max of a lasso with equal weights."""
    correlations = problem.quadratic.compute_gradient(np.zeros(problem.design.p))
    operators = (penalty.operator for penalty in problem.penalties)
    max_weight = max(D.abs_rmatvec(np.ones(D.shape[0])).max() for D in operators)
    return float(np.abs(correlations).max() / (max_weight or 1.0)) or 1.0


class SecantSearch:
    """`compute_norm` solves the penalized problem at a lam, and returns its norm, or NaN after a failure."""

    def __init__(self, compute_norm: Callable[[float], float], initial_lam: float) -> None:
        self._compute_norm = compute_norm
        self._initial_lam = initial_lam
        self._min_lam = MIN_LAM_RATIO * initial_lam
        self._history = deque[tuple[float, float]](maxlen=2)  # of the pairs (lam, norm)

    def find_lam(self, radius: float) -> float | None:
        """Return the multiplier of `radius`, at which `compute_norm` was last called, or None."""
        lam, evaluation = find_multiplier(
            partial(self._evaluate_norm, radius),
            max(self._predict_lam(radius), self._min_lam) if self._history else self._initial_lam,
            safeguard=bisect_geometrically,
            max_steps=MAX_STEPS,
            min_lam=self._min_lam,
        )
        return lam if evaluation.result else None

    def _evaluate_norm(self, radius: float, lam: float) -> NormEvaluation[bool]:
        norm = self._compute_norm(lam)
        if np.isnan(norm):
            return NormEvaluation(False, norm, lam, is_final=True)
        self._history.append((lam, norm))
        is_met = abs(norm - radius) <= RADIUS_TOLERANCE * radius
        return NormEvaluation(
            is_met, norm - radius, self._predict_lam(radius), is_met or lam == self._min_lam
        )

    def _predict_lam(self, radius: float) -> float:
        first_lam, first_norm = self._history[0]
        last_lam, last_norm = self._history[-1]
        if first_norm == last_norm:
            return last_lam * MAX_STEP_RATIO if last_norm > radius else last_lam / MAX_STEP_RATIO
        root = last_lam + (radius - last_norm) * (last_lam - first_lam) / (last_norm - first_norm)
        return min(max(root, last_lam / MAX_STEP_RATIO), last_lam * MAX_STEP_RATIO)
