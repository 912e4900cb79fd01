"""A grid of lam for a small polyhedral program whose loss is strictly convex, with dense matrices.

Only c depends on lam. Each point takes one step of the proximal method of multipliers from the previous point
(x0, z0), as in `refinement`. With the duals eliminated, the Newton system of the active rows S is

    (P + r I + A_S'A_S / r) x = r x0 - c - A_S'(z0 - b / r),    z = z0 + (A x - b) / r on S.

Further steps on each point's S, the rounding and the certificate then treat all points at once, in one
matrix. The caller solves the points that are not certified.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from l1forms.optimality.conic.certificate import compute_exact_certificates
from l1forms.optimality.conic.program import ConeProgram, Point
from l1forms.optimality.conic.refinement import search_line
from l1forms.optimality.conic.scaling import compute_scaling
from l1forms.optimality.conic.solution_sets import ZERO_TOLERANCE
from l1forms.optimality.conic.solver import ConicSolution, ConicSolver, round_point
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array

REGULARIZATION = 2.0**-20  # r; the Newton system's condition number is 1 / r²
SIGN_TOLERANCE = 1e-14
MAX_NEWTON_STEPS = 100
REFINEMENT_STEPS = 3
MIN_GRID_SIZE = 3
MAX_COLUMNS = 650
MAX_MATRIX_ENTRIES = 600_000
MAX_BATCH_SIZE = 100  # of the points that are certified together
MAX_FACTOR_ENTRIES = 2_000_000  # of the factors that are stored for one refinement


def accepts_grid(solver: ConicSolver, grid: Sequence[Hyperparameters]) -> bool:
    """Return whether `solve_grid` applies."""
    parametric = solver.parametric
    row_count, column_count = parametric.rows.A.shape
    is_small = column_count <= MAX_COLUMNS and row_count * column_count <= MAX_MATRIX_ENTRIES
    if not (solver.is_strictly_convex and parametric.rows.is_polyhedral and is_small):
        return False
    if len(grid) < MIN_GRID_SIZE or not parametric.terms or any(None in point.lam for point in grid):
        return False
    lams = np.array([point.lam for point in grid], float).T
    return all(not term.P.nnz or not np.ptp(values) for term, values in zip(parametric.terms, lams))


def solve_grid(solver: ConicSolver, grid: Sequence[Hyperparameters]) -> list[ConicSolution | None]:
    """Return the certified solution at each point of `grid`, or None where none was found."""
    parametric = solver.parametric
    first = parametric.instantiate(grid[0])
    lams = np.array([point.lam for point in grid], float)
    costs = parametric.loss.c + lams @ np.array([term.c for term in parametric.terms])
    scaling = compute_scaling(first.with_vectors(parametric.loss.c, first.b), solver.reference_magnitudes)
    method = _DenseMethod(scaling.scale_program(first))
    with np.errstate(all="ignore"):
        scaled_points = method.solve_points(costs * scaling.columns / scaling.objective)
        x, z = round_point(scaled_points, scaling, parametric.primary_count, ZERO_TOLERANCE)
        certificates = compute_exact_certificates(
            first.with_vectors(costs.T, first.b[:, None]), Point(x.T, z.T)
        )
    solutions: list[ConicSolution | None] = [None] * len(grid)
    for index, certificate in enumerate(certificates):
        if certificate.ok:
            program = first.with_vectors(costs[index], first.b)
            point = Point(x[index], z[index])
            solutions[index] = ConicSolution(
                program, scaling, point, certificate, tuple(lams[index].tolist())
            )
    return solutions


class _DenseMethod:
    """The matrices of a scaled program, and the Cholesky factor for the rows `active_mask`."""

    def __init__(self, program: ConeProgram) -> None:
        self.P = program.P.toarray()
        self.A = program.A.toarray()
        self.b = program.b
        self.inequality_mask = program.inequality_mask
        self.hessian = REGULARIZATION * (self.P + REGULARIZATION * np.eye(len(self.P)))  # times r, as below
        self.active_mask = np.zeros(len(self.b), bool)
        self._gram = np.zeros(self.P.shape)  # of the active rows
        self._set_active_rows(program.equality_mask)

    def solve_points(self, costs: Array) -> Point:
        """Return an uncertified KKT point for each row c of `costs`, as the rows of x and z."""
        batch_count = math.ceil(len(costs) * self.P.size / MAX_FACTOR_ENTRIES)
        point = Point(np.zeros(len(self.P)), np.zeros(len(self.b)))
        batches = []
        for batch_costs in np.array_split(costs, batch_count):
            batch, point = self._solve_batch(batch_costs, point)
            batches.append(batch)
        return Point(*map(np.vstack, zip(*batches)))

    def _solve_batch(self, costs: Array, point: Point) -> tuple[Point, Point]:
        """Return the refined points from the start `point`, and the start of the next batch."""
        x = np.zeros(costs.shape)
        z = np.zeros((len(costs), len(self.b)))
        active_masks = np.zeros(z.shape, bool)
        factors = []
        for index, c in enumerate(costs):
            point = self._take_proximal_step(c, point)
            x[index], z[index] = point
            active_masks[index] = self.active_mask
            factors.append(self.factor)
        for _ in range(REFINEMENT_STEPS):
            violations = (x @ self.A.T - self.b) * active_masks
            right_sides = REGULARIZATION * (x @ self.P + costs + z @ self.A) + violations @ self.A
            dx = -np.array(
                [lapack.dpotrs(factor, row, lower=True)[0] for factor, row in zip(factors, right_sides)]
            )
            x += dx
            z += (violations + dx @ self.A.T * active_masks) / REGULARIZATION
        return Point(x, z), point

    def _set_active_rows(self, active_mask: Array) -> None:
        changed_rows = (active_mask != self.active_mask).nonzero()[0]
        rows = self.A[changed_rows]
        self._gram += (rows.T * np.where(active_mask[changed_rows], 1.0, -1.0)) @ rows
        self.active_mask = active_mask
        self.factor = lapack.dpotrf((self.hessian + self._gram).T, lower=True, clean=False, overwrite_a=True)[
            0
        ]

    def _take_proximal_step(self, c: Array, start: Point) -> Point:
        """Return the next point, by Newton steps with an exact line search. Return `start` if they cycle."""
        A = self.A
        gradient = REGULARIZATION * (self.P @ start.x + c)
        initial_activity = REGULARIZATION * start.z + A @ start.x - self.b  # positive in the active rows
        dx = activity = None
        for _ in range(MAX_NEWTON_STEPS):
            active_mask = self.active_mask
            target_dx = lapack.dpotrs(
                self.factor, -gradient - (initial_activity * active_mask) @ A, lower=True
            )[0]
            target = initial_activity + A @ target_dx
            has_wrong_sign = (np.where(active_mask, -target, target) > SIGN_TOLERANCE) & self.inequality_mask
            if not np.count_nonzero(has_wrong_sign):
                return Point(start.x + target_dx, target * active_mask / REGULARIZATION)
            if dx is None or activity is None:
                dx = target_dx
                activity = target
                active_mask = active_mask ^ has_wrong_sign
            else:
                direction = target_dx - dx
                change = target - activity
                curvature = direction @ self.hessian @ direction
                step, active_mask = search_line(
                    activity, change, curvature, active_mask, self.inequality_mask
                )
                dx = dx + step * direction
                activity = activity + step * change
            self._set_active_rows(active_mask)
        return start
