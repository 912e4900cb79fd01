"""Removal of a signal's component in the common null space of all terms and constraints.

If D c = 0 for every D, the fit to y is c plus the fit to y - c. A large c would otherwise cancel the digits
that D b needs.
"""

from collections.abc import Sequence

import numpy as np

from l1forms.linalg.basis import ClusterBasis
from l1forms.linalg.operator import Operator
from l1forms.linalg.stacked import StackedOperator
from l1forms.problem.least_squares import SignalModel
from l1forms.utils.arrays import EPS, drop_repeats
from l1forms.utils.typing import Array

MIN_POINT_COUNT = 3  # a model with two coefficients is plotted in its canonical coordinates
MIN_REDUCTION_FACTOR = 100  # the component is removed only if that shrinks the signal by this factor
ZERO_ROW_TOLERANCE = 16 * EPS  # of |D| b


def remove_null_space_part(
    quadratic: SignalModel, operators: Sequence[Operator]
) -> tuple[SignalModel, Array | None]:
    """Return the signal minus its least-squares fit in the operators' common null space, and that fit.

    A signal that this would not shrink by `MIN_REDUCTION_FACTOR` is returned unchanged, with None.
    """
    design = quadratic.design
    y = quadratic.y
    if design.p < MIN_POINT_COUNT or not operators or not quadratic.y_norm:
        return quadratic, None
    if not all(_is_nearly_annihilated(operator, y) for operator in operators):
        return quadratic, None
    row_masks = [np.ones(operator.shape[0], bool) for operator in operators]
    basis = StackedOperator(design.p, operators, row_masks).basis
    if not basis.shape[1]:
        return quadratic, None
    factorization = basis.factorize_gram(design.weights)
    if factorization.is_singular() and not isinstance(basis, ClusterBasis):
        return quadratic, None

    origin = np.zeros(design.p)
    ones = np.ones(design.p)
    if not factorization.is_singular() and all(_is_annihilated(operator, ones) for operator in operators):
        origin += y[design.apply_weights(ones).argmax()]  # subtracting an entry of y is exact for nearby ones
    projection = basis.matvec(factorization.solve(basis.rmatvec(design.apply_weights(y - origin))))
    observed_mask = design.column_norms > 0
    remainder = (y - origin - projection) * observed_mask
    min_removed_magnitude = MIN_REDUCTION_FACTOR * np.abs(remainder).max()
    if np.abs(y).max() < min_removed_magnitude:
        return quadratic, None
    if np.abs(projection).max() < min_removed_magnitude:
        return SignalModel((y - origin) * observed_mask, design.weights), origin
    return SignalModel(remainder, design.weights), origin + projection


def _is_nearly_annihilated(operator: Operator, y: Array) -> bool:
    """Test a cheap necessary condition: at least half of the rows of D y are small relative to |D| max|y|."""
    threshold = 2 * max(y.max(), -y.min()) / MIN_REDUCTION_FACTOR
    row_thresholds = operator.abs_matvec(np.broadcast_to(threshold, len(y)))
    rows = operator.matvec(y)
    small_mask = (rows <= row_thresholds) & (rows >= -drop_repeats(row_thresholds))
    return bool(2 * np.count_nonzero(small_mask) >= len(small_mask))


def _is_annihilated(operator: Operator, b: Array) -> bool:
    """Return whether D b is zero to rounding error, for b >= 0."""
    return bool((np.abs(operator.matvec(b)) <= ZERO_ROW_TOLERANCE * operator.abs_matvec(b)).all())
