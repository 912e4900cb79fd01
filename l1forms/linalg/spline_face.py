"""A high-order difference operator D on a face, evaluated without cancellation.

Between knots that are L points apart, a knot of a spline b has size |b| / L^(order - 1), and a row dual has
size |gradient| L^order. For long runs, D b and D'u are therefore smaller than their own rounding errors. In
the coordinates b = N z of the B-splines, the non-zero rows are J z for a well-scaled matrix J, and the duals
of the zero rows follow from the gradient by cumulative sums.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from l1forms.linalg.basis import Basis
from l1forms.linalg.operator import Operator, scatter_values
from l1forms.utils.typing import Array

MIN_AMPLIFICATION = 1e4  # of rounding errors by D, below which D itself is accurate enough


class SplineFace:
    """D P, where P projects onto the splines with these knots. It equals D on the face.

    `jumps` is J. `solve_duals(g, knot_duals)` returns the u with D'u = g that equals `knot_duals` at the
    knots.
    """

    def __init__(
        self,
        operator: SplineOperator,
        knots: Array,
        basis: Basis,
        jumps: Operator | None,
        solve_duals: Callable[..., Array],
        estimate_dual_sensitivity: Callable[[], Array],
    ) -> None:
        self.shape = operator.shape
        self.knots = knots
        self.basis = basis
        self.solve_duals = _cache_latest_call(solve_duals)
        self.compute_coordinates = _cache_latest_call(partial(_compute_refined_coordinates, basis))
        self._project_adjoint = _cache_latest_call(partial(_project_onto_basis, basis))
        self._estimate_dual_sensitivity = estimate_dual_sensitivity
        self.jumps = jumps
        self._basis_condition = 2.0**operator.order  # of B-splines, whatever the knots
        self._row_sums = operator.row_sums

    @cached_property
    def dual_sensitivity(self) -> Array:
        """An estimate of the change in each entry of u per unit change in the entries of g."""
        return self._estimate_dual_sensitivity()

    @cached_property
    def is_ill_conditioned(self) -> bool:
        amplification = (self.dual_sensitivity * self._row_sums).max(initial=0) / self._basis_condition
        return bool(amplification > MIN_AMPLIFICATION)

    @cached_property
    def _column_sums(self) -> Array:
        return self.basis.rmatvec(np.ones(self.shape[1]))

    def matvec(self, b: Array) -> Array:
        """Return D b for b on the face. It is exactly zero outside the knots."""
        if self.jumps is None:
            return np.zeros(self.shape[0])
        return scatter_values(self.jumps.matvec(self.compute_coordinates(b)), self.knots, self.shape[0])

    def rmatvec(self, u: Array) -> Array:
        """Return the projection of D'u onto the face. Only the knots' entries of u contribute."""
        if self.jumps is None or not u[self.knots].any():
            return np.zeros(self.shape[1])
        return self._project_adjoint(self.jumps.rmatvec(u[self.knots]))

    def abs_matvec(self, b: Array) -> Array:
        """Return the magnitude of the terms that `matvec` sums, for coefficients of magnitude b."""
        if self.jumps is None:
            return np.zeros(self.shape[0])
        local_means = self.basis.rmatvec(b) / self._column_sums
        return scatter_values(
            self._basis_condition * self.jumps.abs_matvec(local_means), self.knots, self.shape[0]
        )

    def abs_rmatvec(self, u: Array) -> Array:
        """Return the magnitude of the terms that `rmatvec` sums, for duals of magnitude u."""
        if self.jumps is None or not u[self.knots].any():
            return np.zeros(self.shape[1])
        local_means = self.jumps.abs_rmatvec(u[self.knots]) / self._column_sums
        return self.basis.matvec(self._basis_condition * local_means)


def _compute_refined_coordinates(basis: Basis, b: Array) -> Array:
    """Return the z that minimizes ||N z - b||, with one step of iterative refinement."""
    z = basis.compute_coordinates(b)
    return z + basis.compute_coordinates(b - basis.matvec(z))


def _project_onto_basis(basis: Basis, products: Array) -> Array:
    """Return N (N'N)⁻¹ `products`, which is the projection of v if `products` = N'v."""
    return basis.matvec(basis.factorize_gram().solve(products))


def _cache_latest_call(function: Callable[..., Array]) -> Callable[..., Array]:
    """Reuse the result while the arrays are equal. The refinement and the certificate repeat their calls."""
    latest: tuple[list[Array], Array] | None = None

    def call_cached(*arrays: Array) -> Array:
        nonlocal latest
        entry = latest
        if entry is None or not all(map(np.array_equal, arrays, entry[0])):
            entry = latest = [array.copy() for array in arrays], function(*arrays)
        return entry[1].copy()

    return call_cached


class SplineOperator(Operator):
    """An operator whose faces are spaces of splines. It caches the latest face."""

    _latest_face: tuple[bytes, SplineFace] | None = None

    @abstractmethod
    def _build_face(self, knots: Array) -> SplineFace: ...

    @property
    def precedence(self) -> float:  # type: ignore[override]
        """Lower orders lead: higher differences then cancel exactly, instead of repeating up to rounding."""
        return -1 / self.order

    @cached_property
    def row_sums(self) -> Array:
        return self.abs_matvec(np.ones(self.shape[1]))

    def get_face(self, active_mask: Array) -> SplineFace:
        """Return the face on which the rows in `active_mask` are zero."""
        key = active_mask.tobytes()
        latest = self._latest_face
        if latest is None or latest[0] != key:
            latest = (key, self._build_face(np.flatnonzero(~active_mask)))
            self._latest_face = latest
        return latest[1]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_latest_face": None}

    def select_violated_rows(self, violations: Array, active_mask: Array) -> Array:
        """Select the largest violation in each run of one sign between two knots.

        Without the row weights the duals are smooth, so a knot there makes its neighbors feasible.
        """
        rows = np.flatnonzero(violations != 0)
        magnitudes = np.abs(violations[rows])
        knot_counts = np.flatnonzero(~active_mask).searchsorted(rows)
        is_run_start = np.diff(np.sign(violations[rows]) * (knot_counts + 1), prepend=0) != 0
        maxima = np.maximum.reduceat(magnitudes, np.flatnonzero(is_run_start))
        return scatter_values(magnitudes == maxima[is_run_start.cumsum() - 1], rows, len(violations))


type FaceOperator = Operator | SplineFace


def find_min_vanishing_order(operators: Sequence[Operator], active_masks: Sequence[Array]) -> float:
    """Return the lowest order whose differences are all active, or inf. Higher orders are implied."""
    orders = (D.order for D, mask in zip(operators, active_masks) if D.order and mask.all())
    return min(orders, default=np.inf)


def find_spline_face(
    operators: Sequence[Operator], active_masks: Sequence[Array]
) -> tuple[int, SplineFace] | None:
    """Return the index and face of the ill-conditioned spline operator of highest order with active rows."""
    max_order = find_min_vanishing_order(operators, active_masks)
    splines = [
        (-operator.order, index, operator)
        for index, (operator, mask) in enumerate(zip(operators, active_masks))
        if isinstance(operator, SplineOperator) and operator.order <= max_order and mask.any()
    ]
    for _, index, operator in sorted(splines):
        face = operator.get_face(active_masks[index])
        if face.is_ill_conditioned:
            return index, face
    return None
