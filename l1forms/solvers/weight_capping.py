"""A problem with capped row weights, which solvers receive instead of very large or infinite weights.

A row whose weight exceeds every possible dual is zero at the optimum, and stays zero if its weight is lowered
to a value that still does. The refinement and the certificate work on the original problem, so a cap that is
too low costs only time.
"""

from dataclasses import dataclass, replace

import numpy as np

from l1forms.linalg.operator import Operator
from l1forms.linalg.spline_face import SplineOperator
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.utils.typing import Array

MAX_WEIGHT_RATIO = 1e5  # between the rows of one term, up to which no weight is capped
DUAL_MARGIN = 10  # the capped lam * weight, in multiples of the largest possible dual


@dataclass(frozen=True)
class CappedProblem:
    """`problem` is `original` with the rows of term k multiplied by `row_factors[k]`."""

    original: Problem
    problem: Problem
    row_factors: list[Array | None]

    def apply(self, candidate: Candidate | None) -> Candidate | None:
        """Convert a warm start for the original problem."""
        if candidate is None or self.problem is self.original:
            return candidate
        block_count = len(self.problem.row_blocks)
        duals = self._scale_duals(candidate, -1)
        return candidate._replace(
            active_masks=candidate.active_masks and candidate.active_masks[:block_count],
            duals=duals and duals[:block_count],
        )

    def invert(self, candidate: Candidate) -> Candidate:
        """Convert a solver's candidate to the original problem."""
        if self.problem is self.original:
            return candidate
        active_masks = candidate.active_masks
        duals = self._scale_duals(candidate, 1)
        if self.original.constraints and not self.problem.constraints:
            row_count = self.original.constraints.fixed_row_count
            active_masks = active_masks and [*active_masks, np.ones(row_count, bool)]
            duals = duals and [*duals, np.zeros(row_count)]
        return candidate._replace(active_masks=active_masks, duals=duals)

    def _scale_duals(self, candidate: Candidate, power: int) -> list[Array] | None:
        if candidate.duals is None:
            return None
        duals = list(candidate.duals)
        for k, factors in enumerate(self.row_factors):
            if factors is not None:
                duals[k] = duals[k] * factors**power
        return duals


def cap_row_weights(
    problem: Problem, hyperparameters: Hyperparameters, *, relax_fixed_rows: bool = False
) -> CappedProblem:
    """Return the problem with its weights capped.

    With `relax_fixed_rows`, constraints that only represent infinite weights are replaced by capped weights.
    """
    is_relaxed = relax_fixed_rows and _can_relax(problem, hyperparameters)
    row_factors = [
        _compute_row_factors(problem, penalty, lam, radius, penalty.fixed_mask if is_relaxed else None)
        for penalty, lam, radius in zip(problem.penalties, *hyperparameters)
    ]
    if all(factors is None for factors in row_factors):
        return CappedProblem(problem, problem, row_factors)
    penalties = tuple(
        penalty if factors is None else penalty.with_operator(penalty.operator.scale_rows(factors))
        for penalty, factors in zip(problem.penalties, row_factors)
    )
    capped = replace(problem, penalties=penalties, constraints=None if is_relaxed else problem.constraints)
    return CappedProblem(problem, capped, row_factors)


def estimate_max_duals(quadratic: QuadraticModel, penalty: StructuredPenalty) -> Array:
    """Return, for each row, the magnitude of a dual that could cancel the entire gradient of the loss."""
    if not quadratic.y_norm:
        return np.zeros(penalty.operator.shape[0])
    total_gradient = (
        quadratic.compute_gradient_scale(np.zeros(quadratic.design.p)) @ quadratic.reference_scale
    )
    row_scales = penalty.compute_group_norms(penalty.operator.abs_matvec(quadratic.reference_scale))
    return _get_dual_growth(penalty.operator) * total_gradient / row_scales


def _get_dual_growth(D: Operator) -> float:
    """Return the factor by which the cumulative sums after the first can enlarge a gradient."""
    return float(D.shape[1]) ** (D.order - 1) if isinstance(D, SplineOperator) else 1.0


def _can_relax(problem: Problem, hyperparameters: Hyperparameters) -> bool:
    """Return whether every constraint is a fixed row of a term with a kink and a positive lam or radius."""
    fixed_count = sum(
        np.count_nonzero(penalty.fixed_mask)
        for penalty, lam, radius in zip(problem.penalties, *hyperparameters)
        if penalty.fixed_mask is not None and penalty.has_kink and (lam or radius)
    )
    return problem.constraints is not None and fixed_count == len(problem.constraints.lower)


def _compute_row_factors(
    problem: Problem,
    penalty: StructuredPenalty,
    lam: float | None,
    radius: float | None,
    fixed_mask: Array | None,
) -> Array | None:
    quadratic = problem.quadratic
    D = penalty.operator
    if not penalty.has_kink or not D.shape[0] or not quadratic.y_norm:
        return None
    if fixed_mask is None and D.weight_ratio <= MAX_WEIGHT_RATIO:
        return None
    max_duals = estimate_max_duals(quadratic, penalty)
    if lam:
        factors = DUAL_MARGIN * max_duals / lam
    else:  # a row whose scale far exceeds both the minimum row scale and the radius must be zero
        row_scales = penalty.compute_group_norms(D.abs_matvec(quadratic.reference_scale))
        cap = MAX_WEIGHT_RATIO * max(_get_dual_growth(D) * (radius or 0.0), row_scales.min())
        factors = cap / row_scales
    if fixed_mask is None:
        return np.minimum(factors, 1.0)
    return np.where(fixed_mask, factors, np.minimum(factors, 1.0))
