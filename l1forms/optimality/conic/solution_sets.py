"""The sets of primal and of dual solutions of a scaled program, given one KKT point (x, z).

With the Lagrangian's Hessian H and the Jacobian A, the minimizers are the feasible x + dx with

    H dx = 0,    A_i dx = 0 for the equalities and the rows with z_i > 0,

and the dual solutions are the z + dz >= 0 with A'dz = 0 that are zero outside the tight rows. Both sets are
written in the increments, so that 0 is exactly feasible. Of a cone that is not polyhedral and has a nonzero
dual, every row is fixed, which gives a subset of the minimizers.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.optimality.conic.interior_point import UnboundedError, solve_with_clarabel
from l1forms.optimality.conic.kkt import factorize_kkt
from l1forms.optimality.conic.program import ConeKind, ConeProgram, Cones, Point, Quadratic, reduce_row_maxima
from l1forms.optimality.conic.refinement import (
    NULL_COMPONENT_TOLERANCE,
    Refinement,
    make_probe_vector,
)
from l1forms.optimality.conic.scaling import round_to_power_of_two, scale_matrix
from l1forms.utils.typing import Array, Matrix

TIGHT_TOLERANCE = 1e-13  # of the magnitude of a row's addends
NEGLIGIBLE_CONIC_DUAL = 1e-7
PROJECTION_REGULARIZATION = 1e-11  # smaller singular values count as 0
MAX_FACTORIZATIONS = 1000
MAX_STEP = 1e10  # of the scaled variables, in a linear program
MAX_WARM_FACTORIZATIONS = 25
ZERO_TOLERANCE = 2.0**-44
MIN_PRESOLVE_VARIABLES = 500
FIXED_COMPONENT_TOLERANCE = 1e-14  # a variable with a smaller component in the null space is removed


def find_active_rows(program: ConeProgram, interior_point: Point) -> Array:
    """Return the mask of the inequalities that an interior-point solution shows to be active."""
    return interior_point.z > program.compute_slack(interior_point.x)


def find_tight_rows(program: ConeProgram, point: Point) -> Array:
    """Return the mask of the rows of a polyhedral program that hold with equality."""
    is_tight = program.compute_slack(point.x) <= TIGHT_TOLERANCE * program.compute_row_magnitudes(point.x)
    return is_tight | program.equality_mask | (point.z != 0)


def find_binding_rows(program: ConeProgram, point: Point) -> Array:
    """Return the mask of the rows that are equalities or have a nonzero dual."""
    if program.is_polyhedral:
        return program.equality_mask | (point.z != 0)
    is_positive = find_active_rows(program, point)
    is_nonzero = program.compute_cone_maxima(np.abs(point.z)) > NEGLIGIBLE_CONIC_DUAL
    return program.equality_mask | np.where(program.inequality_mask, is_positive, is_nonzero)


def normalize_rows(matrix: Matrix) -> Matrix:
    """Return the nonzero rows of a CSR `matrix`, each scaled to a largest entry near 1."""
    maxima = reduce_row_maxima(matrix, np.abs(matrix.data))
    scaled = scale_matrix(matrix, 1 / round_to_power_of_two(maxima), np.ones(matrix.shape[1]))
    return scaled if maxima.all() else scaled[maxima > 0]


def sample_null_space(matrix: Matrix, tolerance: float = NULL_COMPONENT_TOLERANCE) -> Array:
    """Project a fixed pseudorandom vector on the null space of `matrix`. Entries to `tolerance` become 0."""
    vector = _build_null_space_projector(matrix)(make_probe_vector(matrix.shape[1]))
    return np.where(np.abs(vector) > tolerance, vector, 0.0)


def _build_null_space_projector(matrix: Matrix) -> Callable[[Array], Array]:
    row_count, column_count = matrix.shape
    solve = factorize_kkt(None, matrix, np.ones(row_count, bool), PROJECTION_REGULARIZATION)

    def project_vector(vector: Array) -> Array:
        for _ in range(2):
            vector = PROJECTION_REGULARIZATION * solve(np.append(vector, np.zeros(row_count)))[:column_count]
        return vector

    return project_vector


def build_primal_set(program: ConeProgram, point: Point) -> ConeProgram:
    """Return the minimizers of `program` as the constraints of a program in dx. Its equalities come first."""
    hessian, A = program.linearize(point)
    binding_mask = find_binding_rows(program, point)
    equalities = normalize_rows(sp.vstack([hessian, A[binding_mask]], "csr"))
    equality_count = equalities.shape[0]
    slack = program.compute_slack(point.x).astype(float)
    if program.is_polyhedral:
        slack[find_tight_rows(program, point)] = 0.0
    cones = [Cones(ConeKind.ZERO, equality_count)]
    for entry, is_binding in program.split_rows(binding_mask):
        is_kept = ~is_binding[:, 0]
        if is_kept.any():
            exponents = None if entry.exponents is None else entry.exponents[is_kept]
            cones.append(entry._replace(count=int(is_kept.sum()), exponents=exponents))
    new_rows = equality_count - 1 + np.cumsum(~binding_mask)
    return ConeProgram(
        sp.csr_array(program.P.shape),
        np.zeros(len(program.c)),
        sp.vstack([equalities, A[~binding_mask]], "csr"),
        np.append(np.zeros(equality_count), slack[~binding_mask]),
        tuple(cones),
        tuple((int(new_rows[row]), Q) for row, Q in program.quadratic_rows if not binding_mask[row]),
    )


def find_free_variables(primal_set: ConeProgram, tolerance: float = NULL_COMPONENT_TOLERANCE) -> Array:
    """Return the mask of the variables that the equalities of `primal_set` do not determine."""
    return sample_null_space(primal_set.A[: primal_set.cones[0].count], tolerance) != 0


def minimize_over_set(feasible_set: ConeProgram, objective: Quadratic) -> tuple[ConeProgram, Point]:
    """Return the program that minimizes `objective` over a set that contains 0, and its solution."""
    unit = float(round_to_power_of_two(np.maximum(np.abs(objective.c), objective.P.diagonal()).max()))
    program = ConeProgram(
        objective.P / unit,
        objective.c / unit,
        feasible_set.A,
        feasible_set.b,
        feasible_set.cones,
        feasible_set.quadratic_rows,
    )
    is_large = (
        len(program.c) >= MIN_PRESOLVE_VARIABLES and program.is_polyhedral and not program.quadratic_rows
    )
    point = _solve_on_free_variables(program) if is_large else _solve_from_origin(program)
    if np.abs(point.x).max() > MAX_STEP and not program.P.nnz:
        raise UnboundedError("only rounding errors bound the objective")
    return program, Point(point.x, np.where(np.abs(point.z) > ZERO_TOLERANCE, point.z, 0))


def _solve_on_free_variables(program: ConeProgram) -> Point:
    """Solve without the variables that the equalities fix at 0, and the rows that have no others.

    The duals of the equalities are valid only for the remaining variables.
    """
    free_mask = find_free_variables(program, FIXED_COMPONENT_TOLERANCE)
    point = Point(np.zeros(len(program.c), np.longdouble), np.zeros(len(program.b), np.longdouble))
    if not free_mask.any():
        return point
    A = program.A[:, free_mask]
    row_mask = np.diff(A.indptr) > 0
    cones = tuple(entry._replace(count=int(mask.sum())) for entry, mask in program.split_rows(row_mask))
    P = program.P[free_mask][:, free_mask]
    reduced = ConeProgram(P, program.c[free_mask], A[row_mask], program.b[row_mask], cones)
    point.x[free_mask], point.z[row_mask] = _solve_from_origin(reduced)
    return point


def _solve_from_origin(program: ConeProgram) -> Point:
    """Return a KKT point: by a few active-set steps from the feasible point 0, or else by Clarabel."""
    if program.is_polyhedral and not program.quadratic_rows:
        origin = Point(np.zeros(len(program.c)), np.zeros(len(program.b)))
        with suppress(SolveError):
            return Refinement(program, program.b == 0, MAX_WARM_FACTORIZATIONS).refine_point(origin)
    point = solve_with_clarabel(program)
    if not program.is_polyhedral:
        return point
    return Refinement(program, find_active_rows(program, point), MAX_FACTORIZATIONS).refine_point(point)


def minimize_dual(program: ConeProgram, point: Point, row_indices: list[int], sign: float = 1.0) -> Point:
    """Return the dual solution that lexicographically minimizes `sign` times the duals of `row_indices`.

    If a large dual set is a segment, a ratio test finds its end. Raise UnboundedError if there is no minimum.
    """
    tight_mask = find_tight_rows(program, point)
    positions = (np.cumsum(tight_mask) - 1)[[row for row in row_indices if tight_mask[row]]]
    if not len(positions):
        return point
    equalities = normalize_rows(program.linearize(point)[1][tight_mask].T.tocsr())
    project_vector = _build_null_space_projector(equalities)
    probe = make_probe_vector(equalities.shape[1])
    direction = project_vector(probe)
    is_free = np.abs(direction) > NULL_COMPONENT_TOLERANCE
    if not is_free[positions].any():
        return point
    identity = sp.eye_array(len(is_free), format="csr")
    is_signed = program.inequality_mask[tight_mask]
    z = point.z.astype(np.longdouble)
    if len(is_free) >= MIN_PRESOLVE_VARIABLES and _are_parallel(
        direction, project_vector(np.sin(1e3 * probe))
    ):
        direction *= -sign * np.sign(direction[positions[is_free[positions]][0]])
        is_decreasing = is_signed & is_free & (direction < 0)
        if not is_decreasing.any():
            raise UnboundedError("the duals have no minimum")
        step_length = (z[tight_mask][is_decreasing] / -direction[is_decreasing]).min()
        z[tight_mask] = _add_dual_step(z[tight_mask], step_length * direction * is_free, is_signed)
        return Point(point.x, z)
    for position in positions[is_free[positions]]:
        equality_count = equalities.shape[0]
        dual_set = ConeProgram(
            sp.csr_array(identity.shape),
            np.zeros(len(is_free)),
            sp.vstack([equalities, -identity[is_signed]], "csr"),
            np.append(np.zeros(equality_count), z[tight_mask][is_signed].astype(float).clip(0)),
            (Cones(ConeKind.ZERO, equality_count), Cones(ConeKind.NONNEGATIVE, int(is_signed.sum()))),
        )
        objective = Quadratic(dual_set.P, sign * (np.arange(len(is_free)) == position))
        _, step = minimize_over_set(dual_set, objective)
        z[tight_mask] = _add_dual_step(z[tight_mask], step.x, is_signed)
        equalities = sp.vstack([equalities, identity[[position]]], "csr")
    return Point(point.x, z)


def _are_parallel(first: Array, second: Array) -> bool:
    remainder = second - first * (first @ second / (first @ first))
    return bool(np.abs(remainder).max() <= NULL_COMPONENT_TOLERANCE * np.abs(second).max())


def _add_dual_step(z: Array, step: Array, is_signed: Array) -> Array:
    """Return z + `step`, with 0 for the entries that cancel or have the wrong sign."""
    updated = z + step
    is_cancelled = np.abs(updated) <= ZERO_TOLERANCE * np.abs(step)
    return np.where(is_cancelled | (is_signed & (updated < 0)), 0, updated)
