"""The data of a path in canonical units, and the functions that all path methods share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.face import Face
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.problem import Candidate, Hyperparameters, Iterate, Problem
from l1forms.utils.typing import Array

MAX_STORED_COEFFICIENTS = 500_000  # a larger exact path is traced again when its coefficients are requested
MIN_PROGRESS_LAM_RATIO = 1e-5  # the progress bar treats this fraction of lam_max as lam = 0


class FastPathError(Exception):
    """A specialized method cannot handle the problem, so the caller must use the general one."""


class PathData(Protocol):
    """The result of a path method. Each array has one entry per knot, in order of decreasing lam."""

    @property
    def exact(self) -> bool: ...
    @property
    def lam(self) -> Array: ...
    @property
    def radius(self) -> Array: ...
    @property
    def loss(self) -> Array: ...
    @property
    def df(self) -> Array: ...

    def iter_coefs(self) -> Iterable[Array]:
        """Yield the coefficients at each knot."""

    def build_candidate(
        self, problem: Problem, hyperparameters: Hyperparameters, knot_index: int, lam: float
    ) -> Candidate | None:
        """Return a warm start for `hyperparameters` on the segment that ends at `knot_index`.

        `lam` estimates the multiplier of the varying term.
        """


class SignChanges(NamedTuple):
    """Row `rows[j]` takes the sign `signs[j]` on the segment that ends at knot `knot_indices[j]`.

    Rows are numbered across the L1 terms that vary or have a positive lam. Every sign starts at 0, and
    `knot_indices` is sorted.
    """

    knot_indices: Array
    rows: Array
    signs: Array

    def compute_signs(self, knot_index: int, row_count: int) -> Array:
        """Return the signs of all `row_count` rows on the segment that ends at `knot_index`."""
        change_count = np.searchsorted(self.knot_indices, knot_index, "right")
        rows, latest_changes = np.unique(self.rows[:change_count][::-1], return_index=True)
        signs = np.zeros(row_count)
        signs[rows] = self.signs[:change_count][::-1][latest_changes]
        return signs


@dataclass(frozen=True, eq=False)
class Polyline:
    """A path that is linear between its knots."""

    lam: Array
    radius: Array
    loss: Array
    df: Array
    term_indices: tuple[int, ...]  # the terms whose rows `sign_changes` numbers
    sign_changes: SignChanges
    coef_factory: Callable[[], Iterable[Array]]  # must be picklable

    exact: ClassVar[bool] = True

    def iter_coefs(self) -> Iterable[Array]:
        return self.coef_factory()

    def build_candidate(
        self, problem: Problem, hyperparameters: Hyperparameters, knot_index: int, lam: float
    ) -> Candidate | None:
        """Return the minimizer on the segment's face, or None if the solve fails."""
        subgradients = [np.zeros(penalty.operator.shape[0]) for penalty in problem.penalties]
        active_masks = [np.zeros(len(subgradient), bool) for subgradient in subgradients]
        duals = subgradients.copy()
        row_count = sum(len(subgradients[index]) for index in self.term_indices)
        signs = self.sign_changes.compute_signs(knot_index, row_count)
        for index in self.term_indices:
            subgradients[index], signs = np.split(signs, [len(subgradients[index])])
            active_masks[index] = subgradients[index] == 0
        lams = [lam if term_lam is None else term_lam for term_lam in hyperparameters.lam]
        iterate = Iterate(np.zeros(problem.design.p), lams, active_masks, subgradients, duals)
        penalized = Hyperparameters(tuple(lams), (None,) * len(lams))
        try:
            Face(replace(problem, constraints=None), penalized, iterate).minimize_objective()
        except SolveError:
            return None
        if problem.constraints is not None:  # they fix signs, so the face satisfies them
            return Candidate(iterate.coef, lams)
        return iterate.to_candidate()


def compute_loss(quadratic: QuadraticModel, coef: Array) -> float:
    """Return (1/2) sum w r², where r is the residual of `coef`."""
    residual = quadratic.y - quadratic.compute_fitted(coef)
    return float(residual @ quadratic.design.apply_weights(residual)) / 2


def integrate_multiplier(lam: Array, radius: Array, last_value: float) -> Array:
    """Return V at each knot of an exact path, from V' = -lam and V = `last_value` at the last knot."""
    decreases = np.diff(radius) * (lam[:-1] + lam[1:]) / 2
    return np.cumsum(np.append(decreases, last_value)[::-1])[::-1]


def compute_progress(lam: float, lam_max: float, lam_min: float) -> float:
    """Return the fraction of the range from `lam_max` to `lam_min` that is above `lam`, on a log scale."""
    if lam_max <= 0 or lam <= 0:
        return 1.0
    log_range = np.log(lam_max / max(lam_min, MIN_PROGRESS_LAM_RATIO * lam_max))
    return min(float(np.log(lam_max / lam) / log_range), 1.0) if log_range > 0 else 1.0
