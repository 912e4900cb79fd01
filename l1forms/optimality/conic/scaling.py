"""Diagonal scaling of a cone program: x = S x', slack = R slack', objective = o objective'.

Equilibration cannot find the size of an auxiliary variable, because rows such as |b| <= u have entries of 1
in any units. Magnitudes are therefore propagated from the primary variables: a row has the magnitude of its
largest known addend, and an auxiliary variable the magnitude at which it balances its rows. The factors of a
polyhedral program are powers of 2, so scaling it adds no rounding error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import lsqr

from l1forms.optimality.conic.program import (
    Block,
    ConeProgram,
    Point,
    Quadratic,
    get_row_indices,
    reduce_row_maxima,
)
from l1forms.utils.typing import Array, Matrix


class Scaling(NamedTuple):
    """The unit of each variable, of each row, and of the objective."""

    columns: Array
    rows: Array
    objective: float

    def scale_program(self, program: ConeProgram, template: ConeProgram | None = None) -> ConeProgram:
        """Return the scaled `program`. `template` is a program that already has its scaled matrices."""
        columns = self.columns
        c = program.c * columns / self.objective
        b = program.b / self.rows
        if template is not None:
            return template.with_vectors(c, b)
        return ConeProgram(
            scale_matrix(program.P, columns / self.objective, columns),
            c,
            scale_matrix(program.A, 1 / self.rows, columns),
            b,
            program.cones,
            tuple(
                (row, scale_matrix(Q, columns / self.rows[row], columns)) for row, Q in program.quadratic_rows
            ),
        )

    def is_equal(self, other: Scaling) -> bool:
        return (
            self.objective == other.objective
            and np.array_equal(self.columns, other.columns)
            and np.array_equal(self.rows, other.rows)
        )

    def scale_increment(self, function: Quadratic, x: Array) -> Quadratic:
        """Return `function`(`x` + S dx) - `function`(`x`), as a function of dx."""
        gradient = (function.P @ x + function.c).astype(float)
        return Quadratic(scale_matrix(function.P, self.columns, self.columns), gradient * self.columns)

    def scale_point(self, point: Point) -> Point:
        return Point(point.x / self.columns, point.z * self.rows / self.objective)

    def unscale_point(self, point: Point) -> Point:
        return Point(point.x * self.columns, point.z / self.rows * self.objective)


def scale_matrix(matrix: Matrix, row_factors: Array, column_factors: Array) -> Matrix:
    """Return diag(`row_factors`) `matrix` diag(`column_factors`), for a CSR matrix."""
    data = matrix.data * row_factors[get_row_indices(matrix)] * column_factors[matrix.indices]
    return sp.csr_array((data, matrix.indices.copy(), matrix.indptr), matrix.shape)  # SciPy sorts in place


def round_to_power_of_two(values: Array) -> Array:
    """Round positive `values` to powers of 2, and replace each 0 by 1."""
    return np.exp2(np.round(np.log2(np.where(values > 0, values, 1.0))))


def estimate_magnitudes(blocks: Sequence[Block], primary_count: int) -> Array:
    """Return the size at which each primary variable balances the constants of the first block with any."""
    magnitudes = np.zeros(primary_count)
    for block in blocks:
        entries = abs(block.A[:, :primary_count])
        curvatures = block.P.diagonal()[:primary_count]
        balances = (
            (np.abs(block.b) @ entries, (entries**2).sum(axis=0)),
            (np.abs(block.c[:primary_count]), curvatures),
        )
        for constants, slopes in balances:
            np.divide(constants, slopes, out=magnitudes, where=(magnitudes == 0) & (slopes > 0))
    is_known = magnitudes > 0
    return np.where(is_known, magnitudes, np.median(magnitudes[is_known]) if is_known.any() else 1.0)


def propagate_magnitudes(program: ConeProgram, known_magnitudes: Array) -> Array:
    """Return a magnitude for each variable, from those of the leading ones. A known 0 is replaced too."""
    magnitudes = np.zeros(len(program.c))
    magnitudes[: len(known_magnitudes)] = known_magnitudes
    A = program.A
    unknown_entries = np.flatnonzero((magnitudes == 0).take(A.indices))
    rows = A.indptr.searchsorted(unknown_entries, "right") - 1
    columns = A.indices[unknown_entries]
    entries = np.abs(A.data[unknown_entries])
    while not magnitudes.all():
        row_maxima = _compute_row_maxima(program, magnitudes)
        for cones, view in program.split_rows(row_maxima):
            if not cones.is_polyhedral:
                tail = view[:, cones.base_count :]
                tail[:] = tail.max(axis=1, keepdims=True)
        estimates = np.zeros(len(magnitudes))
        np.maximum.at(estimates, columns, row_maxima[rows] / entries)
        if not estimates[magnitudes == 0].any():
            estimates = _balance_power_cones(program, row_maxima)
        new_mask = (magnitudes == 0) & (estimates > 0)
        if not new_mask.any():
            break
        magnitudes[new_mask] = estimates[new_mask]
    is_known = magnitudes > 0
    return np.where(is_known, magnitudes, magnitudes[is_known].min() if is_known.any() else 1.0)


def _balance_power_cones(program: ConeProgram, row_maxima: Array) -> Array:
    """Return magnitudes with prod base^alpha = tail in the power cones, or 0 for a variable in none of them.

    A row whose maximum is unknown stands for its first variable. The equations are linear in the logarithms.
    If they are underdetermined, as for a norm, the solution is nearest to the known rows of connected cones.
    """
    A = program.A
    estimates = np.zeros(A.shape[1])
    triplets = []
    cone_count = 0
    for cones, rows in program.split_rows(np.arange(A.shape[0])):
        if cones.exponents is not None:
            weights = np.column_stack([cones.exponents, -np.ones(cones.count)])
            equations = np.repeat(cone_count + np.arange(cones.count), cones.base_count + 1)
            triplets.append((weights.ravel(), equations, rows[:, : cones.base_count + 1].ravel()))
            cone_count += cones.count
    if not triplets:
        return estimates
    weights, equations, rows = map(np.concatenate, zip(*triplets))
    is_unknown = (row_maxima[rows] == 0) & (np.diff(A.indptr)[rows] > 0)
    first_entries = A.indptr[rows[is_unknown]]
    factors = np.where(row_maxima[rows] > 0, row_maxima[rows], 1.0)
    factors[is_unknown] = np.abs(A.data[first_entries])
    columns = A.indices[first_entries]
    system = sp.csr_array((weights[is_unknown], (equations[is_unknown], columns)), (cone_count, A.shape[1]))
    label_count, labels = connected_components(sp.block_array([[None, system], [system.T, None]]) != 0)
    is_known = ~is_unknown & (np.diff(A.indptr)[rows] > 0)
    known_labels = labels[equations[is_known]]
    sums = np.bincount(known_labels, np.log(factors[is_known]), label_count)
    start = (sums / np.bincount(known_labels, minlength=label_count).clip(1))[labels[cone_count:]]
    logarithms = lsqr(system, -np.bincount(equations, weights * np.log(factors)), x0=start)[0]
    estimates[columns] = np.exp(logarithms[columns])
    return estimates


def compute_scaling(program: ConeProgram, magnitudes: Array) -> Scaling:
    """Return the scaling in which variables of these `magnitudes`, the rows and the objective are near 1."""
    columns = round_to_power_of_two(magnitudes)
    row_maxima = _compute_row_maxima(program, columns)
    for row_index, Q in program.quadratic_rows:
        row_maxima[row_index] = max(row_maxima[row_index], (Q.diagonal() * columns**2).max())
    rows = program.compute_row_units(round_to_power_of_two(_replace_empty_rows(program, row_maxima)))
    return Scaling(columns, rows, compute_objective_unit(program, columns))


def compute_objective_unit(program: ConeProgram, columns: Array) -> float:
    """Return the largest addend of the objective at variables of the sizes `columns`, as a power of 2."""
    addends = np.maximum(np.abs(program.c) * columns, program.P.diagonal() * columns**2)
    return float(round_to_power_of_two(addends.max()))


def _compute_row_maxima(program: ConeProgram, magnitudes: Array) -> Array:
    """Return the largest addend of each row."""
    A = program.A
    addends = magnitudes.take(A.indices)
    addends *= A.data
    return np.maximum(np.abs(program.b), reduce_row_maxima(A, np.abs(addends, out=addends)))


def _replace_empty_rows(program: ConeProgram, row_maxima: Array) -> Array:
    return np.where(row_maxima > 0, row_maxima, program.compute_cone_maxima(row_maxima))
