"""Active-set refinement of a scaled polyhedral program, by the proximal method of multipliers.

At the point (x, z), with the Lagrangian's gradient g and Hessian H, an outer iteration minimizes over dx

    dx'(H + r I) dx / 2 + (g - A'z)'dx + ||max(r z - slack + A dx, 0)||² / (2 r),

with no maximum in the equalities. That is piecewise quadratic, and on the piece with the active rows S

    [H + r I  A_S'] [dx  ]   [-g + A_N' z_N]
    [A_S      -r I] [dz_S] = [slack_S      ],    dz_N = -z_N for the other rows N.

Newton steps with an exact line search find S in finitely many steps. Once S is constant, the outer iterations
are iterative refinement of the KKT system of S, with residuals in extended precision. The regularization r
keeps variables and duals that are not unique near their start. A quadratic row is linearized at each x.
"""

from collections.abc import Callable

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.operator import scatter_values
from l1forms.optimality.conic.kkt import factorize_kkt
from l1forms.optimality.conic.program import ConeProgram, Point, get_row_indices
from l1forms.utils.typing import Array, Matrix

INITIAL_REGULARIZATION = 1e-9
MIN_REGULARIZATION = 1e-15
REGULARIZATION_FACTOR = 1e-2
MIN_WEIGHT = 1e-6  # of a row or column in the regularization
SLOW_CONTRACTION = 0.03  # the ratio of successive errors above which the regularization is reduced
TARGET_ERROR = 1e-17
ACCEPTABLE_ERROR = 1e-13
MAGNITUDE_FLOOR = 1e-9  # added to the magnitude of each residual's addends, which may all be 0
SIGN_TOLERANCE = 1e-15  # relative to the step
# A longer first step follows a direction without curvature, far outside the feasible set. The line searches
# then start at dx = 0, because they would take a factorization for every few rows on the way back.
MAX_UNSEARCHED_STEP = 1e-3
MAX_OUTER_ITERATIONS = 30
NULL_COMPONENT_TOLERANCE = 1e-9


def make_probe_vector(length: int) -> Array:
    """Return a fixed pseudorandom vector, which is in no particular subspace, with entries from 1 to 2."""
    return np.random.default_rng(0).uniform(1, 2, length)


class Refinement:
    """The method's state: the active rows, which start at the estimate `active_mask`, and their factors."""

    def __init__(self, program: ConeProgram, active_mask: Array, max_factorizations: int) -> None:
        self.program = program
        self.active_mask = active_mask | program.equality_mask
        self.regularization = np.full(len(program.c) + len(program.b), INITIAL_REGULARIZATION)
        self._level = INITIAL_REGULARIZATION
        self._remaining_factorizations = max_factorizations
        self._solve: Callable[[Array], Array] | None = None

    @np.errstate(over="ignore", invalid="ignore")  # a singular system can diverge, which raises below
    def refine_point(self, start: Point, is_acceptable: Callable[[Point], bool] = lambda _: True) -> Point:
        """Return a KKT point in extended precision, from the point `start`.

        At a knot the active rows are inconsistent by the rounding error of the data, and the residuals stop
        decreasing there. `is_acceptable` then decides whether to go on with less regularization. Raise
        SolveError if the method does not converge.
        """
        point = Point(start.x.astype(np.longdouble), start.z.astype(np.longdouble))
        program = self.program
        previous_error = np.inf
        for iteration in range(MAX_OUTER_ITERATIONS):
            gradient = program.compute_lagrangian_gradient(point).astype(float)
            slack = program.compute_slack(point.x).astype(float)
            rounded = Point(point.x.astype(float), point.z.astype(float))
            if iteration > 1:  # the first step leaves an error of the size of r
                residuals = np.append(np.abs(gradient), np.where(self.active_mask, np.abs(slack), -slack))
                magnitudes = np.append(
                    program.compute_column_magnitudes(rounded), program.compute_row_magnitudes(rounded.x)
                )
                error = (residuals / (magnitudes + MAGNITUDE_FLOOR)).max()
                if error <= TARGET_ERROR:
                    return point
                if error > SLOW_CONTRACTION * previous_error:
                    if (residuals / (magnitudes + 1)).max() <= ACCEPTABLE_ERROR and is_acceptable(point):
                        return point
                    self._reduce_regularization(magnitudes)
                previous_error = error
            dx, dz = self._compute_step(rounded, gradient, slack)
            if not np.isfinite(dx @ dx + dz @ dz):
                break
            z = np.where(self.active_mask, point.z + dz, 0)
            point = Point(point.x + dx, np.where(program.inequality_mask, z.clip(0), z))
        raise SolveError(f"the active-set refinement stopped at a relative residual of {previous_error:.1e}")

    def find_undetermined(self) -> tuple[Array, Array]:
        """Return masks that include the variables, and the duals, that the final KKT system leaves free."""
        assert self._solve is not None
        column_count = len(self.program.c)
        regularization = self._get_active_regularization()
        vector = make_probe_vector(len(regularization))
        for _ in range(2):
            vector = self._solve(regularization * vector)
        is_free = np.abs(vector) > NULL_COMPONENT_TOLERANCE
        return is_free[:column_count], scatter_values(
            is_free[column_count:], self.active_mask, len(self.program.b)
        )

    def _get_active_regularization(self) -> Array:
        return self.regularization[np.append(np.ones(len(self.program.c), bool), self.active_mask)]

    def _reduce_regularization(self, magnitudes: Array) -> None:
        """Reduce r, and weight it so that each residual is proportional to the magnitude of its addends."""
        self._level = max(self._level * REGULARIZATION_FACTOR, MIN_REGULARIZATION)
        self.regularization = self._level * magnitudes.clip(MIN_WEIGHT, 1.0)
        self._solve = None

    def _compute_step(self, point: Point, gradient: Array, slack: Array) -> tuple[Array, Array]:
        """Return dx and dz at the minimum, and leave its active rows in `active_mask`."""
        hessian, A = self.program.linearize(point)
        if self.program.quadratic_rows:
            self._solve = None
        inequality_mask = self.program.inequality_mask
        primal_r = self.regularization[: len(gradient)]
        r = self.regularization[len(gradient) :]
        dx = activity = None  # activity is r z - slack + A dx, which is positive in the active rows
        while True:
            target_dx, dz = self._solve_on_active_set(hessian, A, point.z, gradient, slack)
            target = np.where(self.active_mask, r * (point.z + dz), r * point.z - slack + A @ target_dx)
            has_wrong_sign = np.where(
                self.active_mask,
                target < -SIGN_TOLERANCE * r * np.abs(dz).max(initial=0),
                target > SIGN_TOLERANCE * np.abs(target_dx).max(),
            )
            if not (has_wrong_sign & inequality_mask).any():
                return target_dx, dz
            if dx is None and np.abs(target_dx).max() > MAX_UNSEARCHED_STEP:
                dx = np.zeros(len(gradient))
                activity = r * point.z - slack
                self.active_mask = (activity > 0) | ~inequality_mask
            elif dx is None or activity is None:
                dx = target_dx
                activity = target
                self.active_mask = self.active_mask ^ (has_wrong_sign & inequality_mask)
            else:
                direction = target_dx - dx
                curvature = direction @ (hessian @ direction + primal_r * direction)
                step_length, self.active_mask = search_line(
                    activity / np.sqrt(r),
                    (target - activity) / np.sqrt(r),
                    curvature,
                    self.active_mask,
                    inequality_mask,
                )
                dx = dx + step_length * direction
                activity = activity + step_length * (target - activity)
            self._solve = None

    def _solve_on_active_set(
        self, hessian: Matrix, A: Matrix, z: Array, gradient: Array, slack: Array
    ) -> tuple[Array, Array]:
        if self._solve is None:
            if not self._remaining_factorizations:
                raise SolveError("the active-set refinement reached its iteration limit")
            self._remaining_factorizations -= 1
            self._solve = factorize_kkt(hessian, A, self.active_mask, self._get_active_regularization())
        dz = np.where(self.active_mask, 0.0, -z)
        if dz.any():
            gradient = gradient + np.bincount(A.indices, A.data * dz[get_row_indices(A)], len(gradient))
        solution = self._solve(np.concatenate([-gradient, slack[self.active_mask]]))
        dz[self.active_mask] = solution[len(gradient) :]
        return solution[: len(gradient)], dz


def search_line(
    activity: Array, change: Array, curvature: float, active_mask: Array, inequality_mask: Array
) -> tuple[float, Array]:
    """Return the minimizing step length along a Newton direction, and the mask of the rows active there.

    The derivative is (step - 1) times the curvature on the first piece, and each row that changes its sign
    adds or removes its own curvature from there on.
    """
    active_change = change * active_mask
    slope = float(curvature + active_change @ active_change)
    rows = (inequality_mask & (change != 0) & ((change < 0) == active_mask)).nonzero()[0]
    breakpoints = -activity[rows] / change[rows]
    active_mask = active_mask.copy()
    derivative = -slope
    step_length = 0.0
    for position in breakpoints.argsort():
        width = max(breakpoints.item(position) - step_length, 0.0)
        if derivative + slope * width >= 0:
            break
        derivative += slope * width
        step_length += width
        row = rows[position]
        increment = change.item(row) * change.item(row)
        slope = max(slope - increment, curvature) if active_mask[row] else slope + increment
        active_mask[row] = not active_mask[row]
    return (step_length - derivative / slope if slope else 1.0), active_mask
