"""The driver of the compiled pivoting loop, for the primal tableau of `pivoting` and the dual one."""

import numpy as np

from l1forms.utils.typing import Array

UPDATE_CAPACITY = 64
MAX_STEPS_PER_ROW = 6  # on one segment; more steps indicate cycling, which a new tableau ends
MIN_STEP_LIMIT = 500
MAX_TABLEAU_ENTRIES_PER_CALL = 4_000_000  # times the points; Ctrl-C cannot interrupt the compiled loop
SEARCH_RATIO = 8.0  # of the lams at the ends of a segment, in the search for radii
MAX_SEARCH_STEPS = 12  # in each direction
MIN_RADIUS_DECREASE = 1e-9  # relative; a smaller decrease over a segment means that the radius is minimal


class ParametricSolver:
    """The solution of x = `constants` - `matrix` z in `pivoting_kernels`, as the duals' bounds change.

    It starts with the first `coef_count` rows active, and with `outputs` at the lower and upper `bounds`.
    """

    def __init__(
        self,
        matrix: Array,
        constants: Array,
        coef_count: int,
        outputs: Array,
        bounds: Array,
        *,
        min_pivot: float,
        tolerance: float,
    ) -> None:
        from l1forms.paths.batch import pivoting_kernels

        row_count = len(constants)
        self._kernels = pivoting_kernels
        self._knots = np.empty((max(MAX_STEPS_PER_ROW * row_count, MIN_STEP_LIMIT), 2))
        self._tableau = pivoting_kernels.Tableau(
            matrix,
            constants,
            coef_count,
            min_pivot,
            tolerance,
            matrix.copy(),
            updates=np.empty((UPDATE_CAPACITY, row_count)),
            scales=np.empty(UPDATE_CAPACITY),
            update_count=np.zeros(1, np.int64),
            gain=np.ones(1),
            signs=(np.arange(row_count) >= coef_count).astype(np.int64),
            outputs=np.array([outputs, np.zeros(row_count)]),
            bounds=np.array([bounds, np.zeros((2, row_count))]),
        )

    def solve_points(self, bounds: Array, radius_weights: Array | None = None) -> tuple[Array, Array]:
        """Move to each of `bounds` in turn. Return the outputs and signs, up to the first failure."""
        outputs = np.empty(bounds.shape[::2])
        signs = np.empty(outputs.shape, np.int64)
        weights = np.zeros(0) if radius_weights is None else radius_weights
        chunk_size = 1 + MAX_TABLEAU_ENTRIES_PER_CALL // outputs.shape[1] ** 2
        count = 0
        for start in range(0, len(bounds), chunk_size):
            chunk = slice(start, start + chunk_size)
            count += self._kernels.solve_points(
                self._tableau, bounds[chunk], weights, self._knots, outputs[chunk], signs[chunk]
            )
            if count < chunk.stop:
                break
        return outputs[:count], signs[:count]

    def find_lams(self, radii: Array, weights: Array, offsets: Array, lam: float, lam_scale: float) -> Array:
        """Return the lam at which sum `weights` |v| equals each of `radii`, or the nearest one reached.

        The bounds are `offsets` -/+ lam `weights`. The search starts at `lam`, and follows the path up from
        `lam_scale` and then down to 0, as far as `radii` require. The radius is linear between the knots.
        """
        rates = np.array([-weights, weights])
        self.solve_points((offsets + lam * rates)[None], weights)
        start_radius = float(self._read_knots()[-1, 1])
        lams = [lam]
        knot_radii = [start_radius]

        def extend_path(next_lam: float) -> bool:
            if not len(self.solve_points((offsets + next_lam * rates)[None], weights)[0]):
                return False
            remaining, segment_radii = self._read_knots().T
            lams.extend((next_lam + remaining * (lams[-1] - next_lam)).tolist())
            knot_radii.extend(segment_radii.tolist())
            return True

        for _ in range(MAX_SEARCH_STEPS):
            radius = knot_radii[-1]
            if radius <= radii.min() + MIN_RADIUS_DECREASE * max(start_radius, radii.max()):
                break
            if not extend_path(max(SEARCH_RATIO * lams[-1], lam_scale)):
                break
            if knot_radii[-1] >= radius * (1 - MIN_RADIUS_DECREASE):
                break
        for next_lam in [*lam / SEARCH_RATIO ** np.arange(1, MAX_SEARCH_STEPS), 0.0] if lam else []:
            if knot_radii[-1] >= radii.max() or not extend_path(next_lam):
                break
        order = np.argsort(lams)
        negated_radii = np.maximum.accumulate(-np.array(knot_radii)[order])
        return np.where(radii > 0, np.interp(-radii, negated_radii, np.array(lams)[order]), max(lams))

    def _read_knots(self) -> Array:
        """Return the rows (remaining fraction, radius) of the last segment."""
        return self._knots[: 1 + np.argmax(self._knots[:, 0] == 0)]
