"""Clarabel on the matrices of a cone program.

A quadratic row ||F x||² / 2 <= u, for its linear slack u, is passed as the second-order cone
||(u - 1/2, F x)|| <= u + 1/2. Its multiplier is the sum of the duals of the two rows that contain u.

The maximum t of two affine functions has the rows t >= u'x and t >= v'x. In the variable s = t - v'x they are
s >= (u - v)'x and s >= 0, with the same duals. For a quantile loss, that removes one of the two copies of X.
"""

import math
from functools import partial
from typing import Any

import clarabel
import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.optimality.conic.program import (
    ConeKind,
    ConeProgram,
    Cones,
    Point,
    build_rotation,
    get_row_indices,
    reduce_row_maxima,
)
from l1forms.solvers.backends import run_clarabel
from l1forms.utils.typing import Array, Matrix

POLYHEDRAL_TOLERANCE = 1e-9  # the refinement supplies the remaining digits
CONIC_TOLERANCE = 1e-13
# A polyhedral program that stalls above this residual is solved again, with more regularization of the KKT
# matrix. From such a point, the refinement would take a factorization for every few rows.
MAX_STALLED_RESIDUAL = 1e-7
RETRY_REGULARIZATIONS = (1e-6, 1e-7)
RAY_TOLERANCE = 1e-3
MIN_SUBSTITUTED_ROW_LENGTH = 5
MAX_NONZERO_RATIO = 0.8  # of the matrix after a substitution to the matrix before it
STEP_FRACTIONS = (0.99, 0.9, 0.7)  # of the distance to the boundary; shorter steps stall less often


class InfeasibleError(SolveError):
    """Clarabel reports that the program has no feasible point."""


class UnboundedError(SolveError):
    """Clarabel reports that the program's objective has no lower bound."""


def solve_with_clarabel(
    program: ConeProgram, step_fraction: float = STEP_FRACTIONS[0], *, skip_refinement: bool = False
) -> Point:
    """Return Clarabel's last iterate, however accurate. Raise SolveError if it is not an approximation.

    `skip_refinement` tries first without the iterative refinement of Clarabel's linear systems, which is a
    quarter of its time or more.
    """
    row_count = len(program.b)
    cones = [cone for entry in program.cones for cone in _build_clarabel_cones(entry)]
    A = program.A
    b = program.b
    rotation = _build_second_order_rotation(program)
    if rotation is not None:
        A = rotation @ A
        b = rotation @ b
    cone_starts = []
    for row_index, Q in program.quadratic_rows:
        factor = _factorize_semidefinite(Q)
        cone_starts.append(len(b))
        A = sp.vstack([A, program.A[[row_index, row_index]], factor], "csr")
        b = np.concatenate([b, b[row_index] + np.array([0.5, -0.5]), np.zeros(factor.shape[0])])
        cones.append(clarabel.SecondOrderConeT(2 + factor.shape[0]))

    tolerance = POLYHEDRAL_TOLERANCE if program.is_polyhedral else CONIC_TOLERANCE
    options: dict[str, Any] = dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], tolerance)
    options["max_step_fraction"] = step_fraction
    if program.is_polyhedral:
        options["direct_solve_method"] = "qdldl"
    c = program.c
    substitution = _build_substitution(program) if program.is_polyhedral else None
    if substitution is not None and (substituted := A @ substitution).nnz <= MAX_NONZERO_RATIO * A.nnz:
        A = substituted
        c = c @ substitution
    else:
        substitution = None
    run_solver = partial(run_clarabel, program.P, c, A, b, cones)
    result = run_solver(options | {"iterative_refinement_enable": False}) if skip_refinement else None
    if result is None or "Solved" not in str(result.status):
        result = run_solver(options)
    for regularization in RETRY_REGULARIZATIONS if program.is_polyhedral else ():
        if "Infeasible" in str(result.status) or _measure_residual(result) <= MAX_STALLED_RESIDUAL:
            break
        retry = run_solver(options | {"static_regularization_constant": regularization})
        result = min(result, retry, key=_measure_residual)
    status = str(result.status)
    if "PrimalInfeasible" in status:
        raise InfeasibleError("Clarabel found no feasible point")
    x = np.array(result.x) if substitution is None else substitution @ np.array(result.x)
    if "DualInfeasible" in status:
        if not program.is_polyhedral or _is_recession_direction(program, x):
            raise UnboundedError("Clarabel found the objective unbounded")
        return Point(np.zeros(len(x)), np.zeros(row_count))  # the refinement converges from any start
    z = np.array(result.z)
    if not (np.isfinite(x).all() and np.isfinite(z).all()):
        raise SolveError(f"Clarabel ended with the status {status}")
    for (row_index, _), start in zip(program.quadratic_rows, cone_starts):
        z[row_index] += z[start] + z[start + 1]
    return Point(x, z[:row_count] if rotation is None else rotation @ z[:row_count])


def _build_substitution(program: ConeProgram) -> Matrix | None:
    """Return the T of x = T x' that replaces each t by its s, or None if there is no such variable.

    A t is the last column of exactly two long inequalities, and is not in the Hessian.
    """
    A = program.A
    column_count = A.shape[1]
    row_lengths = np.diff(A.indptr)
    rows = np.flatnonzero(program.inequality_mask & (row_lengths >= MIN_SUBSTITUTED_ROW_LENGTH))
    if not len(rows):
        return None
    last_columns = reduce_row_maxima(A, A.indices)
    is_substituted = np.bincount(last_columns[rows], minlength=column_count) == 2
    is_substituted[program.P.indices] = False
    if not is_substituted.any():
        return None
    source_rows = np.zeros(column_count, int)
    source_rows[last_columns[rows]] = rows
    source = A[source_rows[is_substituted]]
    entry_rows = np.flatnonzero(is_substituted)[get_row_indices(source)]
    is_pivot = source.indices == entry_rows
    values = -source.data / source.data[is_pivot].repeat(np.diff(source.indptr))
    diagonal = np.arange(column_count)
    indices = np.append(entry_rows[~is_pivot], diagonal), np.append(source.indices[~is_pivot], diagonal)
    return sp.csr_array((np.append(values[~is_pivot], np.ones(column_count)), indices), program.P.shape)


def _measure_residual(result: Any) -> float:
    """Return the larger of Clarabel's relative primal and dual residuals, or inf if one is NaN."""
    return float(np.nan_to_num([result.r_prim, result.r_dual], nan=np.inf).max())


def _is_recession_direction(program: ConeProgram, direction: Array) -> bool:
    """Test Clarabel's proof of unboundedness row by row. Its own test overlooks rows with tiny entries."""
    direction = np.where(np.abs(direction) > RAY_TOLERANCE**2 * np.abs(direction).max(), direction, 0.0)
    sizes = np.abs(direction)
    changes = program.A @ direction
    violations = np.where(program.equality_mask, np.abs(changes), changes)
    is_flat = direction @ (program.P @ direction) <= RAY_TOLERANCE**2 * sizes @ (abs(program.P) @ sizes)
    return bool(is_flat and (violations <= RAY_TOLERANCE * (abs(program.A) @ sizes)).all())


def _is_rotated(cones: Cones) -> bool:
    """Return whether `cones` are sqrt(u v) >= ||w||, which is ||((u - v) / 2, w)|| <= (u + v) / 2."""
    return cones.base_count == 2 and bool(np.all(cones.exponents == 0.5))


def _build_second_order_rotation(program: ConeProgram) -> Matrix | None:
    row_indices = program.split_rows(np.arange(len(program.b)))
    starts = [rows[:, 0] for cones, rows in row_indices if _is_rotated(cones)]
    return build_rotation(len(program.b), np.concatenate(starts)) if starts else None


def _build_clarabel_cones(cones: Cones) -> list[Any]:
    match ConeKind.SECOND_ORDER if _is_rotated(cones) else cones.kind:
        case ConeKind.ZERO:
            return [clarabel.ZeroConeT(cones.count)]
        case ConeKind.NONNEGATIVE:
            return [clarabel.NonnegativeConeT(cones.count)]
        case ConeKind.SECOND_ORDER:
            return [clarabel.SecondOrderConeT(cones.size)] * cones.count
        case ConeKind.SEMIDEFINITE:
            return [clarabel.PSDTriangleConeT(math.isqrt(2 * cones.size))] * cones.count
        case ConeKind.EXPONENTIAL:
            return [clarabel.ExponentialConeT()] * cones.count
    assert cones.exponents is not None
    if cones.size == 3:
        return [clarabel.PowerConeT(alpha) for alpha in cones.exponents[:, 0]]
    return [clarabel.GenPowerConeT(list(alpha), 1) for alpha in cones.exponents]


def _factorize_semidefinite(Q: Matrix) -> Matrix:
    """Return a sparse F with F'F = Q."""
    support = np.flatnonzero(Q.diagonal())
    selection = sp.eye_array(Q.shape[0], format="csr")[support]
    if Q.nnz == len(support):
        return sp.diags_array(np.sqrt(Q.diagonal()[support])) @ selection
    eigenvalues, eigenvectors = np.linalg.eigh(Q[support][:, support].toarray())
    return sp.csr_array((eigenvectors * np.sqrt(eigenvalues.clip(0))).T) @ selection
