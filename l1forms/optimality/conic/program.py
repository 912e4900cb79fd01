"""Cone programs, and their compilation from CVXPY expressions.

CVXPY represents a convex function of the primary variables x by auxiliary variables u. With w = (x, u),

    f(x) = min over u of  w'P w / 2 + c'w + constant,  subject to  b - A w in K,

where K is a product of cones. That is a `Block`. The loss and each term are compiled once, to one block each.
A term's lam then multiplies its P and c, and its radius bounds them, so no hyperparameter needs CVXPY again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from l1forms.problem.problem import Hyperparameters
from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix


class ConeKind(Enum):
    ZERO = auto()
    NONNEGATIVE = auto()
    SECOND_ORDER = auto()
    SEMIDEFINITE = auto()
    EXPONENTIAL = auto()
    POWER = auto()


class Cones(NamedTuple):
    """`count` consecutive cones of one kind, with `size` rows each.

    A power cone is prod base^alpha >= ||tail||. Its alpha is a row of `exponents`, and its bases come first.
    """

    kind: ConeKind
    count: int  # type: ignore[assignment]
    size: int = 1
    exponents: Array | None = None

    @property
    def is_polyhedral(self) -> bool:
        return self.kind in (ConeKind.ZERO, ConeKind.NONNEGATIVE)

    @property
    def base_count(self) -> int:
        return 0 if self.exponents is None else self.exponents.shape[1]


class Point(NamedTuple):
    """The variables `x` of a cone program, and the dual variable `z` of each row."""

    x: Array
    z: Array


@dataclass(frozen=True, eq=False)
class ConeProgram:
    """Minimize x'P x / 2 + c'x subject to slack(x) in K, where slack(x) = b - A x.

    Each entry (i, Q) of `quadratic_rows` subtracts x'Q x / 2 from the slack of the inequality i.
    """

    P: Matrix
    c: Array
    A: Matrix
    b: Array
    cones: tuple[Cones, ...]
    quadratic_rows: tuple[tuple[int, Matrix], ...] = ()

    def with_vectors(self, c: Array, b: Array) -> ConeProgram:
        """Return the program with this `c` and `b`. It shares what has been derived from the matrices."""
        program = ConeProgram(self.P, c, self.A, b, self.cones, self.quadratic_rows)
        vars(program).update({name: getattr(self, name) for name in _DERIVED_FROM_MATRICES})
        return program

    @cached_property
    def is_polyhedral(self) -> bool:
        """Whether every row is an equality or a scalar inequality."""
        return all(cones.is_polyhedral for cones in self.cones)

    @cached_property
    def equality_mask(self) -> Array:
        return self._expand_to_rows([cones.kind is ConeKind.ZERO for cones in self.cones])

    @cached_property
    def inequality_mask(self) -> Array:
        return self._expand_to_rows([cones.kind is ConeKind.NONNEGATIVE for cones in self.cones])

    def _expand_to_rows(self, flags: Sequence[bool]) -> Array:
        return np.repeat(np.array(flags, bool), [cones.count * cones.size for cones in self.cones])

    def split_rows(self, values: Array) -> list[tuple[Cones, Array]]:
        """Return each entry of `cones` with its view of `values`, which has one row for each cone."""
        views = []
        start = 0
        for cones in self.cones:
            stop = start + cones.count * cones.size
            views.append((cones, values[start:stop].reshape(cones.count, cones.size)))
            start = stop
        return views

    def compute_cone_maxima(self, values: Array) -> Array:
        """Return, for each row, the maximum of `values` over the row's cone."""
        maxima = values.copy()
        for cones, view in self.split_rows(maxima):
            if not cones.is_polyhedral:
                view[:] = view.max(axis=1, keepdims=True)
        return maxima

    def compute_row_units(self, magnitudes: Array) -> Array:
        """Return the least units >= the positive `magnitudes` in which each cone is the same cone."""
        units = magnitudes.copy()
        for cones, view in self.split_rows(units):
            if cones.exponents is not None:
                bases, tail = np.hsplit(view, [cones.base_count])
                means = (bases**cones.exponents).prod(axis=1, keepdims=True)
                tail[:] = np.maximum(tail.max(axis=1, keepdims=True), means)
                bases *= tail[:, :1] / means
            elif not cones.is_polyhedral:
                view[:] = view.max(axis=1, keepdims=True)
        return units

    def compute_slack(self, x: Array) -> Array:
        slack = self.b - self.A @ x
        for row_index, Q in self.quadratic_rows:
            slack[row_index] -= x @ (Q @ x) / 2
        return slack

    def compute_row_magnitudes(self, x: Array) -> Array:
        """Return the sum of the magnitudes of the addends in each row's slack."""
        abs_x = np.abs(x)
        magnitudes = np.abs(self.b) + self._abs_matrix @ abs_x
        for row_index, Q in self.quadratic_rows:
            magnitudes[row_index] += abs_x @ (abs(Q) @ abs_x) / 2
        return magnitudes

    def compute_lagrangian_gradient(self, point: Point) -> Array:
        gradient = self.P @ point.x + self.c + self._transposed_matrix @ point.z
        for row_index, Q in self.quadratic_rows:
            gradient += point.z[row_index] * (Q @ point.x)
        return gradient

    def compute_column_magnitudes(self, point: Point) -> Array:
        """Return the sum of the magnitudes of the addends in each entry of the Lagrangian's gradient."""
        abs_x = np.abs(point.x)
        abs_z = np.abs(point.z)
        magnitudes = self._abs_hessian @ abs_x + np.abs(self.c) + self._abs_transposed_matrix @ abs_z
        for row_index, Q in self.quadratic_rows:
            magnitudes += abs_z[row_index] * (abs(Q) @ abs_x)
        return magnitudes

    def linearize(self, point: Point) -> tuple[Matrix, Matrix]:
        """Return the Hessian of the Lagrangian, and the Jacobian of minus the slack."""
        hessian = self.P
        jacobian = self.A
        for row_index, Q in self.quadratic_rows:
            hessian = hessian + float(point.z[row_index]) * Q
            selector = sp.csr_array(([1.0], ([row_index], [0])), shape=(len(self.b), 1))
            jacobian = jacobian + selector @ sp.csr_array((Q @ point.x.astype(float))[None])
        return hessian, jacobian

    @cached_property
    def _transposed_matrix(self) -> Matrix:
        return self.A.T

    @cached_property
    def _abs_matrix(self) -> Matrix:
        return _compute_absolute(self.A)

    @cached_property
    def _abs_transposed_matrix(self) -> Matrix:
        return self._abs_matrix.T

    @cached_property
    def _abs_hessian(self) -> Matrix:
        return _compute_absolute(self.P) if self.P.nnz else self.P


def _compute_absolute(matrix: Matrix) -> Matrix:
    """Return |`matrix`| for a CSR matrix without duplicates, which `abs` would sort first."""
    return sp.csr_array((np.abs(matrix.data), matrix.indices.copy(), matrix.indptr), matrix.shape)


_DERIVED_FROM_MATRICES = tuple(
    name for name, member in vars(ConeProgram).items() if isinstance(member, cached_property)
)


class Block(NamedTuple):
    """One convex function, or the indicator of constraints. The primary variables are its first columns."""

    P: Matrix
    c: Array
    constant: float
    A: Matrix
    b: Array
    cones: tuple[Cones, ...] = ()


def get_row_indices(matrix: Matrix) -> Array:
    """Return the row of each stored entry of a CSR matrix."""
    return np.arange(matrix.shape[0]).repeat(matrix.indptr[1:] - matrix.indptr[:-1])


class SparseRows(NamedTuple):
    """Rows in CSR order. SciPy's constructors and `vstack` cost more than a small program's arithmetic."""

    values: Array
    columns: Array
    lengths: Array

    @classmethod
    def from_matrix(cls, matrix: Matrix) -> SparseRows:
        return cls(matrix.data, matrix.indices, np.diff(matrix.indptr))

    @classmethod
    def from_dense(cls, array: Array) -> SparseRows:
        rows, columns = array.nonzero()
        return cls(array[rows, columns], columns.astype(np.int32), np.bincount(rows, minlength=len(array)))


def stack_rows(blocks: Sequence[SparseRows], column_count: int) -> Matrix:
    """Return the CSR matrix of the rows of `blocks`."""
    values, columns, lengths = map(np.concatenate, zip(*blocks))
    indptr = np.append(0, lengths.cumsum()).astype(columns.dtype)
    return sp.csr_array((values, columns, indptr), (len(lengths), column_count))


def reduce_row_maxima(matrix: Matrix, values: Array) -> Array:
    """Return the maximum of `values`, one for each entry of a CSR matrix, in each row. It is 0 if empty."""
    starts = matrix.indptr[:-1]
    has_entries = matrix.indptr[1:] > starts
    maxima = np.zeros(len(starts), values.dtype)
    maxima[has_entries] = np.maximum.reduceat(values, starts[has_entries])
    return maxima


def compile_block(expression: Any, variable: cp.Variable, constraints: Sequence[Any] = ()) -> Block:
    """Compile a convex scalar `expression` of the primary `variable`, restricted by `constraints`."""
    problem = cp.Problem(cp.Minimize(expression), list(constraints))
    primary_count = variable.size
    if not problem.variables():
        problem = cp.Problem(cp.Minimize(expression + 0 * cp.sum(variable)), list(constraints))
    nonzero_count = sum(np.size(constant.value) for constant in problem.constants())
    limits.check_form_bytes(limits.estimate_form_bytes(nonzero_count, primary_count))
    data, _, inverse_data = problem.get_problem_data("CLARABEL", solver_opts={})

    column_count = len(data["c"])
    start = data["param_prob"].var_id_to_col[variable.id]
    order = np.r_[start : start + primary_count, :start, start + primary_count : column_count]
    P = sp.csr_array(data["P"][:, order])[order] if "P" in data else sp.csr_array((column_count,) * 2)
    A = sp.csr_array(data["A"])
    A = sp.csr_array((A.data, order.argsort().astype(A.indices.dtype)[A.indices], A.indptr), A.shape)
    P.eliminate_zeros()
    A.eliminate_zeros()
    constant = float(inverse_data[-1][cp.settings.OFFSET])
    block = Block(P, data["c"][order], constant, A, data["b"], _read_cones(data["dims"]))
    return _rotate_cones(block) if data["dims"].soc else block


def compose_block(block: Block, matrix: Matrix) -> Block:
    """Return the block of f(`matrix` x), given that of f. CVXPY would take far longer for the product."""
    row_count, column_count = matrix.shape
    rows = SparseRows.from_matrix(matrix.tocsr()) if sp.issparse(matrix) else SparseRows.from_dense(matrix)
    auxiliary_count = len(block.c) - row_count
    limits.check_form_bytes(limits.estimate_form_bytes(len(rows.values), column_count))
    columns = column_count + np.arange(auxiliary_count, dtype=np.int32)
    identity = SparseRows(np.ones(auxiliary_count), columns, np.ones(auxiliary_count, int))
    transform = stack_rows([rows, identity], column_count + auxiliary_count)
    P = sp.csr_array(transform.T @ block.P @ transform if block.P.nnz else (transform.shape[1],) * 2)
    return block._replace(P=P, c=block.c @ transform, A=block.A @ transform)


def build_rotation(row_count: int, starts: Array) -> Matrix:
    """Return the symmetric matrix that maps the rows (u, v) at each of `starts` to (u + v, u - v) / 2."""
    diagonal = np.ones(row_count)
    diagonal[starts] = 0.5
    diagonal[starts + 1] = -0.5
    coupling = np.zeros(row_count - 1)
    coupling[starts] = 0.5
    return sp.diags_array([coupling, diagonal, coupling], offsets=[-1, 0, 1], format="csr")


def _rotate_cones(block: Block) -> Block:
    """Write each cone ||(u - v, w)|| <= u + v as the power cone sqrt(u v) >= ||w|| / 2.

    CVXPY encodes powers so. There u and v have different units, and cannot be scaled while they share rows.
    """
    row_count = len(block.b)
    pattern = sp.hstack([block.A, sp.csr_array(block.b[:, None])], "csr") != 0
    shares_entry = pattern[:-1].multiply(pattern[1:]).sum(axis=1) > 0
    factors = np.ones(row_count)
    is_start = np.zeros(row_count, bool)
    cones: list[Cones] = []
    stop = 0
    for entry in block.cones:
        start = stop
        stop += entry.count * entry.size
        if entry.kind is not ConeKind.SECOND_ORDER or entry.size < 3:
            cones.append(entry)
            continue
        for is_rotated, run in groupby(shares_entry[start : stop : entry.size]):
            count = len(list(run))
            rows = np.arange(start, start + count * entry.size).reshape(count, entry.size)
            start += rows.size
            if is_rotated:
                is_start[rows[:, 0]] = True
                factors[rows[:, 2:]] = 0.5
                cones.append(Cones(ConeKind.POWER, count, entry.size, np.full((count, 2), 0.5)))
            else:
                cones.append(entry._replace(count=count))
    rotation = sp.diags_array(factors) @ build_rotation(row_count, np.flatnonzero(is_start))
    A = sp.csr_array(rotation @ block.A)
    A.eliminate_zeros()
    return block._replace(A=A, b=rotation @ block.b, cones=tuple(cones))


def _read_cones(dimensions: Any) -> tuple[Cones, ...]:
    """Return the cones of CVXPY's `dimensions`, in its order of rows."""
    cones = [Cones(ConeKind.ZERO, dimensions.zero), Cones(ConeKind.NONNEGATIVE, dimensions.nonneg)]
    for size in dimensions.soc:
        count = cones.pop().count if (cones[-1].kind, cones[-1].size) == (ConeKind.SECOND_ORDER, size) else 0
        cones.append(Cones(ConeKind.SECOND_ORDER, count + 1, size))
    cones += [Cones(ConeKind.SEMIDEFINITE, 1, order * (order + 1) // 2) for order in dimensions.psd]
    cones.append(Cones(ConeKind.EXPONENTIAL, dimensions.exp, 3))
    exponents = np.array(dimensions.p3d, float)
    cones.append(Cones(ConeKind.POWER, len(exponents), 3, np.column_stack([exponents, 1 - exponents])))
    cones += [Cones(ConeKind.POWER, 1, len(alpha) + 1, np.array([alpha], float)) for alpha in dimensions.pnd]
    return tuple(entry for entry in cones if entry.count)


class Quadratic(NamedTuple):
    """The function x'P x / 2 + c'x + constant."""

    P: Matrix
    c: Array
    constant: float = 0.0

    def compute_value(self, x: Array) -> float:
        return float(x @ (self.P @ x) / 2 + self.c @ x + self.constant)

    def compute_magnitude(self, x: Array) -> float:
        """Return the sum of the magnitudes of the addends that depend on `x`."""
        abs_x = np.abs(x)
        curvature = abs_x @ (abs(self.P) @ abs_x) / 2 if self.P.nnz else 0.0
        return float(curvature + np.abs(self.c) @ abs_x)


class ParametricProgram:
    """The blocks of a loss, of terms and of constraints, over one vector of variables.

    Attributes
    ----------
    loss, terms
        The objective of the loss's block, and of each term's.
    rows
        The program that minimizes `loss` subject to the rows of all blocks.
    loss_rows, term_rows
        The rows of the loss's block, and of each term's.
    """

    def __init__(
        self, primary_count: int, loss: Block, terms: Sequence[Block], constraints: Sequence[Block]
    ) -> None:
        blocks = [loss, *terms, *constraints]
        column_starts = primary_count + np.cumsum([0, *(len(block.c) - primary_count for block in blocks)])
        column_count = int(column_starts[-1])
        objectives = []
        matrices = []
        for block, start, stop in zip(blocks, column_starts, column_starts[1:]):
            columns = np.r_[:primary_count, start:stop].astype(block.A.indices.dtype)
            c = np.zeros(column_count)
            c[columns] = block.c
            indptr = np.zeros(column_count + 1, int)
            indptr[columns + 1] = np.diff(block.P.indptr)
            P = sp.csr_array(
                (block.P.data.copy(), columns[block.P.indices], indptr.cumsum()), (column_count,) * 2
            )
            objectives.append(Quadratic(P, c, block.constant))
            matrices.append(SparseRows(block.A.data, columns[block.A.indices], np.diff(block.A.indptr)))
        row_starts = np.cumsum([0, *(len(block.b) for block in blocks)])

        self.primary_count = primary_count
        self._other_blocks = terms, constraints
        self._bounded_programs: dict[tuple[int, ...], ConeProgram] = {}
        self.loss = objectives[0]
        self.terms = objectives[1 : len(terms) + 1]
        self.loss_rows = slice(len(loss.b))
        self.term_rows = [slice(*row_starts[index + 1 : index + 3]) for index in range(len(terms))]
        self._term_columns = [slice(*column_starts[index + 1 : index + 3]) for index in range(len(terms))]
        self.rows = ConeProgram(
            self.loss.P,
            self.loss.c,
            stack_rows(matrices, column_count),
            np.concatenate([block.b for block in blocks]),
            tuple(cones for block in blocks for cones in block.cones),
        )

    def replace_loss(self, loss: Block) -> ParametricProgram:
        return ParametricProgram(self.primary_count, loss, *self._other_blocks)

    def embed_term_variables(self, term_index: int, values: Array) -> Array:
        """Return all variables, given `values` that start with those of a term's block. The others are 0."""
        x = np.zeros(len(self.loss.c))
        columns = np.r_[: self.primary_count, self._term_columns[term_index]]
        x[columns] = values[: len(columns)]
        return x

    def get_radius_rows(self, hyperparameters: Hyperparameters) -> dict[int, int]:
        """Return the row of `instantiate` that bounds each constrained term, by the term's index."""
        term_indices = [index for index, radius in enumerate(hyperparameters.radius) if radius is not None]
        return {term_index: len(self.rows.b) + rank for rank, term_index in enumerate(term_indices)}

    def instantiate(self, hyperparameters: Hyperparameters) -> ConeProgram:
        """Return the program for these `hyperparameters`. The radii are its last rows."""
        program = self._get_bounded_program(tuple(self.get_radius_rows(hyperparameters)))
        P = program.P
        c = program.c
        bounds = []
        for term, lam, radius in zip(self.terms, *hyperparameters):
            if radius is not None:
                bounds.append(radius - term.constant)
            elif lam:
                P = P + lam * term.P if term.P.nnz else P
                c = c + lam * term.c
        b = np.append(self.rows.b, bounds)
        return program.with_vectors(c, b) if P is program.P else replace(program, P=P, c=c, b=b)

    def _get_bounded_program(self, term_indices: tuple[int, ...]) -> ConeProgram:
        """Return `rows`, with a row that bounds each of these terms by 0."""
        if not term_indices:
            return self.rows
        if term_indices not in self._bounded_programs:
            terms = [self.terms[index] for index in term_indices]
            radius_rows = SparseRows.from_dense(np.array([term.c for term in terms]))
            self._bounded_programs[term_indices] = replace(
                self.rows,
                A=stack_rows([SparseRows.from_matrix(self.rows.A), radius_rows], len(self.loss.c)),
                b=np.append(self.rows.b, np.zeros(len(terms))),
                cones=(*self.rows.cones, Cones(ConeKind.NONNEGATIVE, len(terms))),
                quadratic_rows=tuple(
                    (row, term.P) for row, term in enumerate(terms, len(self.rows.b)) if term.P.nnz
                ),
            )
        return self._bounded_programs[term_indices]
