"""Bounds on the rounding error of the quantities in the KKT conditions.

Each bound is a multiple of the magnitude of the terms that were summed, so it does not depend on units.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.spline_face import SplineFace
from l1forms.problem.problem import Iterate, Problem
from l1forms.utils.arrays import EPS, compute_max, drop_repeats
from l1forms.utils.typing import Array


class Tolerance(NamedTuple):
    """Relative tolerances for the two kinds of sum in a gradient."""

    data: float  # for sums over the rows of X
    penalty: float  # for sums over the rows of D; smaller, because their terms can be far larger


TARGET_TOLERANCE = Tolerance(16 * EPS, 4 * EPS)  # the refinement stops when it reaches this
ACCEPTABLE_TOLERANCE = Tolerance(2e-13, 8 * EPS)  # it accepts this when it stalls
CERTIFIED_TOLERANCE = Tolerance(1e-12, 16 * EPS)  # the certificate requires this
ROW_TOLERANCE = 64 * EPS  # for an entry of D b
MAX_RELATIVE_ALLOWANCE = 1e-6  # of the quantity under test; a larger allowance would make the test vacuous
MAX_GRADIENT_ALLOWANCE = MAX_RELATIVE_ALLOWANCE / 10  # of the gradient's scale
MAX_SPLINE_DUAL_ALLOWANCE = MAX_RELATIVE_ALLOWANCE / 2  # of the duals' scale
SPLINE_DUAL_ERROR_FACTOR = 4  # times `Tolerance.penalty`, for the cumulative sums themselves
MIN_ALLOWANCE = 1e-200  # added to each allowance, so that 0 / 0 is 0
RATIO_CHUNK_SIZE = 2**14  # a longer temporary array costs more than the arithmetic


class ErrorBounds:
    """The error bounds at one iterate, computed on demand."""

    def __init__(self, problem: Problem, iterate: Iterate) -> None:
        self._problem = problem
        self._iterate = iterate.copy()
        self._tangent_tolerances: dict[Tolerance, Array] = {}
        self.operators = problem.get_face_operators(iterate.active_masks)

    @cached_property
    def row_scales(self) -> list[Array]:
        """For each block, the magnitude of the terms in each row of D b. A group's rows get their norm."""
        coefficient_scale = self._problem.quadratic.compute_coefficient_scale(self._iterate.coef)
        return [
            block.compute_group_norms(D.abs_matvec(coefficient_scale))
            for block, D in zip(self._problem.row_blocks, self.operators)
        ]

    @cached_property
    def _gradient_scale(self) -> Array:
        """The gradient's scale: all 0, or positive even in zero columns, to which D passes its errors."""
        scale = self._problem.quadratic.compute_gradient_scale(self._iterate.coef)
        return replace_zeros(scale) if scale.strides[0] and (scale[0] or scale.any()) else scale

    def compute_tangent_tolerance(self, tolerance: Tolerance) -> Array:
        """Return the allowance for each entry of the gradient of Q + sum lam P over the inactive rows.

        The result is cached, and must not be modified in place.
        """
        if tolerance in self._tangent_tolerances:
            return self._tangent_tolerances[tolerance]
        iterate = self._iterate
        allowance = tolerance.data * drop_repeats(self._gradient_scale)
        terms = zip(self._problem.penalties, self.operators, iterate.lam, iterate.subgradients)
        for penalty, D, lam, subgradient in terms:
            if not (0 < lam < np.inf and tolerance.penalty):
                continue
            if penalty.is_curved:
                row_errors = penalty.compute_subgradient_scale(
                    D.matvec(iterate.coef), D.abs_matvec(np.abs(iterate.coef)), subgradient
                )
            else:
                row_errors = np.abs(subgradient)
            row_errors *= tolerance.penalty * lam
            column_errors = D.abs_rmatvec(row_errors)
            allowance = np.add(allowance, column_errors, out=column_errors)
        if len(allowance) < len(self._gradient_scale):
            allowance = np.broadcast_to(allowance, len(self._gradient_scale))
        self._tangent_tolerances[tolerance] = allowance
        return allowance

    def compute_reduced_tolerance(self, tolerance: Tolerance, basis: Basis) -> Array:
        """Return the allowance for each entry of N' gradient, where N is `basis`.

        It is capped relative to the gradient's scale, unless a squared term has lam > 0.
        """
        allowance = basis.abs_rmatvec(self.compute_tangent_tolerance(tolerance))
        terms = zip(self._problem.penalties, self._iterate.lam)
        if not self._gradient_scale[0] or any(lam and penalty.is_quadratic for penalty, lam in terms):
            return allowance
        return np.minimum(allowance, MAX_GRADIENT_ALLOWANCE * basis.abs_rmatvec(self._gradient_scale))

    def compute_normal_tolerance(self, tolerance: Tolerance, duals: list[Array]) -> Array:
        """Return the allowance for each entry of the gradient plus sum D'u, for the row duals `duals`."""
        allowance = self.compute_tangent_tolerance(tolerance)
        for D, u in zip(self.operators, duals):
            dual_errors = D.abs_rmatvec(np.abs(u))
            dual_errors *= tolerance.penalty
            allowance = np.add(allowance, dual_errors, out=dual_errors)
        return allowance

    def compute_spline_dual_tolerance(
        self, tolerance: Tolerance, face: SplineFace, dual_scale: float
    ) -> Array:
        """Return the allowance for each dual that `face` computes by cumulative sums."""
        summation_error = SPLINE_DUAL_ERROR_FACTOR * tolerance.penalty * dual_scale
        propagated_error = tolerance.data * self._gradient_scale.max() * face.dual_sensitivity
        return summation_error + np.minimum(propagated_error, MAX_SPLINE_DUAL_ALLOWANCE * dual_scale)

    def compute_norm_tolerance(self, term_index: int, radius: float, tolerance: Tolerance) -> float:
        """Return the allowance for P(D b) - `radius` in one term."""
        row_scales = self.operators[term_index].abs_matvec(np.abs(self._iterate.coef))
        norm_scale = float(np.abs(self._iterate.subgradients[term_index]).dot(row_scales))
        allowance = tolerance.data * radius + tolerance.penalty * norm_scale
        return min(allowance, MAX_RELATIVE_ALLOWANCE * radius) if radius else allowance


def compute_error_ratio(error: Array, allowance: Array | float) -> float:
    """Return max |`error`| / `allowance`, where 0 / 0 is 0. A NaN propagates, and fails every comparison."""
    if error.size > RATIO_CHUNK_SIZE:
        allowance = np.broadcast_to(allowance, error.shape)
        chunks = (slice(start, start + RATIO_CHUNK_SIZE) for start in range(0, error.size, RATIO_CHUNK_SIZE))
        return float(np.max([compute_error_ratio(error[chunk], allowance[chunk]) for chunk in chunks]))
    return compute_max(np.abs(error / (allowance + MIN_ALLOWANCE)))
