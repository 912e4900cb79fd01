"""The homotopy of one L1 term on a signal, where D is a graph, or a band matrix that may wrap around.

It pivots as `pivoting` does. With X = I and positive weights W, each face is strictly convex, and

    b = b0 + lam b1,    u = u0 + lam u1,

where (b0, u0) solves W b + D'u = W y on the face, and (b1, u1) solves it for -D's, with the signs s of the
inactive rows. `signal_kernels`, or `batch.spline_kernels` for a trend, gives both in linear time. The KKT
conditions are tested at both ends of each segment. A problem that is too ill conditioned, or fails that test,
is left to the general method.

Reference: Arnold and Tibshirani (2016), "Efficient implementations of the generalized lasso dual path
algorithm", Journal of Computational and Graphical Statistics 25(1).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operator import get_entries
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.paths.base import FastPathError
from l1forms.paths.homotopy.problem import HomotopyProblem
from l1forms.paths.homotopy.segment import Knot
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE, MAX_GRADIENT_ALLOWANCE
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

if TYPE_CHECKING:
    from l1forms.paths.homotopy.signal_kernels import Band

MIN_ROW_COUNT = 150  # a shorter path takes less time than loading numba
MAX_ROW_WIDTH = 8  # columns from a row's first entry to its last, for a band matrix
MAX_WEIGHT_RATIO = 1e4  # among the points, and among the rows of D
MAX_CONDITION_NUMBER = 4e6  # of a band matrix; its square times the rounding unit must be far below 1
RELATIVE_ERROR = 128 * EPS  # of a row of D b or a dual, relative to the terms that it sums
KNOT_TIE_TOLERANCE = 1e-11  # relative to lam
MAX_PIVOTS_PER_ROW = 10  # at one value of lam; only rounding error can cause cycling


class _FaceSolution(NamedTuple):
    """Each array has the value at lam = 0 in row 0, and the derivative in lam in row 1."""

    coefs: Array
    duals: Array
    row_values: Array
    is_dependent: Array | bool  # whether a row is a combination of the active rows


class _FaceSolver(ABC):
    """Solves on the faces of one kind of D, and describes the rounding error of its solutions."""

    knot_error: ClassVar[float] = 0.0  # relative to lam; a row that a knot releases inherits it

    def __init__(self, problem: HomotopyProblem) -> None:
        self._problem = problem
        self.column_sums = problem.D.abs_rmatvec(np.ones(problem.D.shape[0]))  # of the errors in D'u

    @abstractmethod
    def solve_face(self, signs: Array, active_mask: Array) -> _FaceSolution: ...

    @abstractmethod
    def complete_knot(self, knot: Knot, signs: Array) -> Knot:
        """Return `knot` with the coefficients and radius of the face with these `signs`."""


class _MatrixSolver(_FaceSolver):
    """Solves W b + D'u = g for both right-hand sides, and computes the rows as D b."""

    def __init__(self, problem: HomotopyProblem, weights: Array) -> None:
        super().__init__(problem)
        self._right_sides = np.array([weights * problem.quadratic.y, np.zeros(len(weights))])

    @abstractmethod
    def _solve_system(self, active_mask: Array, G: Array) -> tuple[Array, Array, Array | bool]:
        """Return the coefficients, the duals and `is_dependent`, for the rows of `G`."""

    def solve_face(self, signs: Array, active_mask: Array) -> _FaceSolution:
        D = self._problem.D
        self._right_sides[1] = -D.rmatvec(signs)
        coefs, duals, is_dependent = self._solve_system(active_mask, self._right_sides)
        return _FaceSolution(coefs, duals, np.array([D.matvec(b) for b in coefs]), is_dependent)

    def complete_knot(self, knot: Knot, signs: Array) -> Knot:
        values = self._problem.D.matvec(knot.coef)
        if isinstance(self._problem.D, GraphOperator) and values[signs == 0].any():  # make them exact zeros
            knot = knot._replace(coef=self._problem.project_onto_face(signs == 0, knot.coef))
        return knot._replace(radius=float(np.abs(values * signs).sum()))


class _SplineSolver(_FaceSolver):
    knot_error = 1e-10  # the duals beside a knot approach their bound slowly

    def __init__(self, problem: HomotopyProblem, D: DifferenceOperator, weights: Array) -> None:
        from l1forms.paths.batch import spline_kernels

        super().__init__(problem)
        self.column_sums = np.maximum.accumulate(self.column_sums)  # cumulative sums pass their errors on
        y = problem.quadratic.y
        self._trends = [spline_kernels.build_trend(D, values, weights) for values in (y, np.zeros(len(y)))]
        self._state = spline_kernels.allocate_state(len(y), D.order - 1)

    def complete_knot(self, knot: Knot, signs: Array) -> Knot:
        return knot  # D b would lose the digits of a small jump

    def solve_face(self, signs: Array, active_mask: Array) -> _FaceSolution:
        from l1forms.paths.batch.spline_kernels import solve_affine_face

        self._state.signs[:] = signs
        coefs = np.empty((2, len(self._state.coef)))
        duals, row_values = np.zeros((2, 2, len(signs)))
        solve_affine_face(self._trends[0], self._trends[1], self._state, coefs, duals, row_values)
        return _FaceSolution(coefs, duals, row_values, False)


class _ForestSolver(_MatrixSolver):
    def __init__(self, problem: HomotopyProblem, D: GraphOperator, weights: Array) -> None:
        super().__init__(problem, weights)
        edge_weights = np.broadcast_to(D.weights, D.shape[0]).astype(float)
        self._graph = D.tails.astype(np.int64), D.heads.astype(np.int64), edge_weights, weights

    def _solve_system(self, active_mask: Array, G: Array) -> tuple[Array, Array, Array | bool]:
        from l1forms.paths.homotopy.signal_kernels import solve_on_forest

        tails, heads, *_ = self._graph
        coefs, duals, roots = solve_on_forest(*self._graph, active_mask, G)
        return coefs, duals, roots.take(tails) == roots.take(heads)


class _BandSolver(_MatrixSolver):
    """The rows of a cyclic D are taken alternately from both ends, so that D D' has no corner entries."""

    def __init__(self, problem: HomotopyProblem, weights: Array) -> None:
        super().__init__(problem, weights)
        D = problem.D.matrix.sorted_indices()
        row_count, p = D.shape
        starts = D.indices[D.indptr[:-1]]
        self._is_cyclic = isinstance(problem.D, CyclicOperator)
        self._order = self._inverse_order = np.arange(row_count)
        if self._is_cyclic:
            width = np.diff(D.indptr).max()
            self._order = np.argsort(np.minimum(self._order, row_count - 0.5 - self._order))
            self._inverse_order = np.argsort(self._order)
        else:
            width = (D.indices[D.indptr[1:] - 1] - starts).max() + 1
        if width > MAX_ROW_WIDTH or not (self._is_cyclic or (np.diff(starts) > 0).all()):
            raise FastPathError  # increasing starts imply independence
        probe = np.random.default_rng(0).standard_normal(p)
        duals = problem.get_face(np.ones(row_count, bool)).solve_duals(probe)
        condition_number = np.linalg.norm(problem.D.abs_rmatvec(np.abs(duals)))
        condition_number *= np.sqrt(weights.max() / weights.min())
        if not condition_number <= MAX_CONDITION_NUMBER:
            raise FastPathError
        self._max_steps = 1 + int(np.log(EPS) / np.log(EPS * max(condition_number, 1.0) ** 2))
        self._band = _build_band(D[self._order], weights)

    def _solve_system(self, active_mask: Array, G: Array) -> tuple[Array, Array, Array | bool]:
        from l1forms.paths.homotopy.signal_kernels import solve_on_band

        if not self._is_cyclic:
            return *solve_on_band(self._band, active_mask, G, self._max_steps), False
        coefs, duals = solve_on_band(self._band, active_mask[self._order], G, self._max_steps)
        return coefs, duals.take(self._inverse_order, axis=1), bool(np.count_nonzero(~active_mask) == 1)


def _build_band(D: Matrix, weights: Array) -> Band:
    from l1forms.paths.homotopy.signal_kernels import Band

    entry_counts = np.diff(D.indptr)
    entry_mask = np.arange(entry_counts.max()) < entry_counts[:, None]
    columns = np.zeros(entry_mask.shape, np.uint32)
    columns[entry_mask] = D.indices
    entries = np.zeros(entry_mask.shape)
    entries[entry_mask] = D.data
    values, rows, gram_columns = get_entries(sp.tril(D @ sp.diags_array(1 / weights) @ D.T))
    gram = np.zeros((D.shape[0], 1 + (rows - gram_columns).max()))
    gram[rows, rows - gram_columns] = values
    return Band(
        columns, entries, gram, 1 / weights, tuple(range(entries.shape[1])), tuple(range(gram.shape[1]))
    )


def _select_solver(problem: HomotopyProblem, weights: Array) -> _FaceSolver:
    D = problem.D
    if isinstance(D, GraphOperator):
        return _ForestSolver(problem, D, weights)
    if isinstance(D, DifferenceOperator):
        return _SplineSolver(problem, D, weights)
    return _BandSolver(problem, weights)


class SignalHomotopy:
    """The state of the method. The constructor raises FastPathError unless the method applies."""

    def __init__(self, problem: HomotopyProblem) -> None:
        quadratic = problem.quadratic
        D = problem.D
        if not isinstance(quadratic, SignalModel) or D.shape[0] < MIN_ROW_COUNT:
            raise FastPathError
        weights = np.array(quadratic.design.explicit_weights)
        if problem.ridge is not None or not problem.varying_mask.all():
            raise FastPathError
        if weights.max() > MAX_WEIGHT_RATIO * weights.min() or D.weight_ratio > MAX_WEIGHT_RATIO:
            raise FastPathError
        self.problem = problem
        self.weights = weights
        self.solver = _select_solver(problem, weights)
        self.active_mask = problem.find_independent_rows()
        self.signs = np.zeros(D.shape[0])
        self.weighted_y = weights * quadratic.y
        y_scale = float(np.abs(quadratic.y).max())
        row_scales = D.abs_matvec(np.full(D.shape[1], y_scale))
        self.row_errors = RELATIVE_ERROR * row_scales
        self.row_allowances = CERTIFIED_TOLERANCE.data * row_scales
        self.max_allowance = MAX_GRADIENT_ALLOWANCE * y_scale * weights.min()
        self.data_allowances = CERTIFIED_TOLERANCE.data * y_scale * weights
        matrix = D.matrix
        self.csr_arrays = (
            matrix.indptr.astype(np.uintp),
            matrix.indices.astype(np.uintp),
            matrix.data.astype(float),
        )
        self.dual_error = (
            RELATIVE_ERROR * y_scale * float(np.linalg.norm(weights)) / self.solver.column_sums.max()
        )

    def iter_knots(self, lam_min: float) -> Iterator[Knot]:
        """Yield a knot wherever the signs of D b change, and one at `lam_min`."""
        previous: Knot | None = None
        for start_coef, end in self._iter_segments(lam_min):
            if previous is not None and (changed_mask := end.signs != previous.signs).any():
                has_split = end.signs[changed_mask].any()  # otherwise the next face has the exact zeros
                coef = previous.coef if has_split else start_coef
                yield self.solver.complete_knot(previous._replace(coef=coef), previous.signs * ~changed_mask)
            previous = end
        assert previous is not None
        yield self.solver.complete_knot(previous, previous.signs)

    def _iter_segments(self, lam_min: float) -> Iterator[tuple[Array, Knot]]:
        """Yield the first coefficients of each segment, and its end."""
        face = self.solver.solve_face(self.signs, self.active_mask)
        lam = 2 * max(float(np.abs(face.duals[0]).max()), lam_min) or 1.0
        pivot_count = 0
        while pivot_count < MAX_PIVOTS_PER_ROW * len(self.signs):
            row, next_lam = self._find_next_event(face, lam)
            is_last = next_lam <= lam_min * (1 + KNOT_TIE_TOLERANCE)
            if is_last or next_lam < lam:
                next_lam = lam_min if is_last else next_lam
                yield self._certify_segment(face, lam, next_lam)
                lam = next_lam
                pivot_count = 0
            if is_last:
                return
            self.signs[row] = np.sign(face.duals[0, row]) * self.active_mask[row]
            self.active_mask[row] ^= True
            face = self.solver.solve_face(self.signs, self.active_mask)
            pivot_count += 1
        raise FastPathError

    def _find_next_event(self, face: _FaceSolution, lam: float) -> tuple[int, float]:
        """Return the row to pivot on, and the lam of that pivot. Of tied rows, it is the first."""
        from l1forms.paths.homotopy.signal_kernels import find_next_event

        return find_next_event(
            self.active_mask,
            self.signs,
            face.duals,
            face.row_values,
            self.row_errors,
            self.dual_error,
            lam,
            KNOT_TIE_TOLERANCE,
        )

    def _certify_segment(self, face: _FaceSolution, lam: float, next_lam: float) -> tuple[Array, Knot]:
        """Test the KKT conditions at both ends of a segment, and return what `_iter_segments` yields."""
        from l1forms.paths.homotopy.signal_kernels import check_solution

        dual_scale = max(lam, float(np.abs(face.duals[0]).max()))
        allowances = self.data_allowances + CERTIFIED_TOLERANCE.penalty * dual_scale * self.solver.column_sums
        np.minimum(allowances, self.max_allowance, out=allowances)
        start_allowances = self.row_allowances
        if self.solver.knot_error:
            start_allowances = start_allowances + self.solver.knot_error * lam * np.abs(face.row_values[1])
        for end_lam, row_allowances in (float(lam), start_allowances), (float(next_lam), self.row_allowances):
            if not check_solution(
                self.csr_arrays,
                face[:3],
                self.signs,
                end_lam,
                self.weighted_y,
                self.weights,
                allowances,
                row_allowances,
                end_lam * (1 + 2 * KNOT_TIE_TOLERANCE) + 2 * self.dual_error,
            ):
                raise FastPathError
        lams = np.array([[lam], [next_lam]])
        coefs = face.coefs[0] + lams * face.coefs[1]
        signed_values = self.signs * (face.row_values[0] + lams * face.row_values[1])
        signs = self.signs * (np.maximum(*signed_values) > self.row_errors)
        df = coefs.shape[1] - np.count_nonzero(self.active_mask)
        if not (self.active_mask | face.is_dependent | (signs != 0)).all():  # a tie in the data
            df = self.problem.get_face(signs == 0).basis.shape[1]
        return coefs[0], Knot(next_lam, coefs[1], float(np.abs(signs) @ np.abs(signed_values[1])), df, signs)
