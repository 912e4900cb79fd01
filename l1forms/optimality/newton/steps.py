"""Newton steps: when to build a new quadratic model, how much to damp it, and how accurate the result is.

The size of a step is its largest change of eta, in units of the loss's `predictor_scale`. The curvature of an
exponential family changes by at most that fraction. If the model's Hessian has the relative error `drift`,
from its damping and from the steps since it was computed, a step of size s leaves an error of about

    s (drift + s).
"""

from collections.abc import Callable

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.newton.objective import Point, Ray, SmoothObjective
from l1forms.optimality.newton.quadratic import MIN_DAMPING, LocalModel
from l1forms.utils.typing import Array

INITIAL_DAMPING = 0.1
WARM_DAMPING = 1e-4
RATE_MARGIN = 3  # by which the next contraction with the same Hessian may be slower than the last
TARGET_ERROR = 1e-12
MIN_TERM_SUM = 1e-140  # of the slopes; the squares of smaller ones are about to underflow

type ModelBuilder = Callable[[SmoothObjective, Point, float], LocalModel]  # the last argument is the damping


class NewtonSteps:
    """The current point, and what the steps that led to it show about its error."""

    def __init__(self, objective: SmoothObjective, point: Point, damping: float = INITIAL_DAMPING) -> None:
        self.objective = objective
        self.point = point
        self.damping = damping
        self.model: LocalModel | None = None
        self.drift = 0.0
        self.size = np.inf  # of the latest step
        self.error = np.inf
        self.is_contracting = True  # whether the latest step was at most half of the one before
        self._is_reused = False

    def switch_objective(self, objective: SmoothObjective, point: Point) -> None:
        """Continue from `point`, which has the same eta, on other columns."""
        self.objective = objective
        self.point = point
        self.model = None

    @property
    def can_reuse_hessian(self) -> bool:
        if self.model is None or not self.objective.loss.trusted_step:
            return False
        return self.drift <= self.model.max_drift and (self.is_contracting or self.error == np.inf)

    @property
    def final_damping(self) -> float:
        return max(min(self.damping, self.objective.loss.final_damping), MIN_DAMPING)

    def predict_error(self) -> float:
        """Return the error that a step with the least damping would leave."""
        return self.error * (self.error + (self.drift if self.can_reuse_hessian else self.final_damping))

    def update_model(self, build_model: ModelBuilder, *, is_damped: bool = True) -> LocalModel:
        """Return the model at the current point, with the previous Hessian if that is accurate enough."""
        self._is_reused = self.can_reuse_hessian
        if self._is_reused:
            assert self.model is not None
            self.model = self.model.move_anchor(self.point)
        else:
            self.model = None  # frees its arrays
            damping = self.damping if is_damped else self.final_damping
            self.model = build_model(self.objective, self.point, damping)
            self.drift = damping + self.model.hessian_error
            if 0 < self.model.term_sum < MIN_TERM_SUM and self.objective.loss.has_likelihood:
                raise SolveError("The gradient of the loss underflows. Use a larger lam or a smaller radius.")
        return self.model

    def take_step(self, coef: Array, ray: Ray | None = None) -> float:
        """Search the line to `coef`, a minimizer of the current model. Return the step length."""
        assert self.model is not None
        move = self.objective.search_line(self.point, self.model.build_step(self.point, coef), ray)
        self.point = move.point
        self.is_contracting = move.size <= self.size / 2
        observed_rate = (
            RATE_MARGIN * move.size / self.size if self._is_reused and 0 < self.size < np.inf else np.inf
        )
        self.size = move.size
        self.drift += move.size
        if move.step_length == 1:
            self.error = move.size * min(self.drift, observed_rate, 1.0)
            self.damping = max(self.damping * self.objective.loss.damping_decay, MIN_DAMPING)
        else:
            self.error = move.size
            self.damping = min(self.damping / move.step_length, 1.0)
        return move.step_length
