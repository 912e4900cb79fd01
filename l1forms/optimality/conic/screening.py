"""Screening of the observations of a piecewise linear loss on a tall X.

Each observation adds the maximum of two affine functions to the loss, which is affine plus s_i |r_i(x)|. The
scale s_i is the norm of the observation's row in standardized columns, so that an error in x changes each r_i
by a similar amount. If the sign of r_i is fixed, the observation is linear and needs no row or variable.

1. Newton steps estimate x, with |r| replaced by Huber's function of a decreasing bandwidth h. Each step is a
   cone program in the primary variables and the terms, whose size does not depend on the observations.
2. The observations with the smallest |r_i| are the working set, and the signs of the others are fixed.
3. That program is a relaxation. If its solution has the fixed signs strictly, the two programs coincide near
   it, and so have the same multipliers and selected minimizer. Otherwise the working set grows.

The result is certified on all observations.

Reference: Portnoy and Koenker (1997), "The Gaussian hare and the Laplacian tortoise: computability of
squared-error versus absolute-error estimators", Statistical Science 12(4).
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.optimality.conic.interior_point import UnboundedError, solve_with_clarabel
from l1forms.optimality.conic.program import Block, ConeKind, ConeProgram, Cones, Point
from l1forms.optimality.conic.scaling import Scaling, compute_objective_unit, compute_scaling
from l1forms.optimality.conic.solver import ConicSolution, ConicSolver
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array, Matrix

WORKING_SET_PER_VARIABLE = 6  # observations for each primary variable
MIN_WORKING_SET_SIZE = 100
MIN_OBSERVATION_COUNT = 800
MAX_WORKING_SET_FRACTION = 0.3  # of the observations; a larger set saves less than a failure would cost
WORKING_SET_GROWTH = 3
MAX_REPAIRS = 2  # that add only the observations with a wrong sign, before the working set grows
SIGN_MARGIN = 1e-9  # the least scaled slack of a row that is omitted
MIN_DENSE_FILL = 0.1
MAX_NEWTON_STEPS = 40
MAX_BANDWIDTH_REDUCTION = 8  # in one step
CONVERGED_STEP = 0.3  # the median change in r, over the bandwidth
MIN_TIED_BANDWIDTH = 0.25  # of the bandwidth that uniform residuals would have; tied ones would give 0
OUTER_CURVATURE = 0.05  # times 1 / |r| outside the bandwidth, so that a rare column has curvature too
LINE_SEARCH_STEPS = 8


class PiecewiseLinearLoss:
    """A block with auxiliary variables t, of which each has a positive cost and two rows that bound it.

    Attributes
    ----------
    pair_rows
        The two rows of each observation, with the shape (2, n). The first is tight where r > 0.
    slopes, intercepts, scales
        The residuals are r = `slopes` x - `intercepts`, and the loss is `gradient`'x + `scales`'|r|.
    """

    def __init__(self, block: Block, primary_count: int) -> None:
        is_auxiliary = block.A.indices >= primary_count
        self.block = block
        self.observations = block.A.indices[is_auxiliary] - primary_count  # of each row
        self.pair_rows = self.observations.argsort(kind="stable").reshape(-1, 2).T
        self.pivots = -block.A.data[is_auxiliary]
        self.tight_duals = block.c[primary_count:][self.observations] / self.pivots
        half_duals = self.tight_duals / 2
        self.gradient = block.c[:primary_count] + (half_duals @ block.A)[:primary_count]
        count = self.pair_rows.shape[1]
        weights = (half_duals[self.pair_rows].T * [1, -1]).ravel()
        differences = sp.csr_array(
            (weights, self.pair_rows.T.ravel(), 2 * np.arange(count + 1)), (count, 2 * count)
        )
        slopes = (differences @ block.A)[:, :primary_count]
        squares = sp.csr_array((slopes.data**2, slopes.indices, slopes.indptr), slopes.shape)
        column_sums = np.ones(count) @ squares
        leverages = squares @ (1 / np.where(column_sums > 0, column_sums, 1.0))
        self.scales = np.sqrt(np.where(leverages > 0, leverages, 1.0))
        self.intercepts = differences @ block.b / self.scales
        slopes.data /= self.scales.repeat(np.diff(slopes.indptr))
        self.slopes = slopes.toarray() if slopes.nnz >= MIN_DENSE_FILL * count * primary_count else slopes

    @staticmethod
    def accepts_block(block: Block, primary_count: int) -> bool:
        """Return whether `block` has this form, and enough observations to screen."""
        count = len(block.c) - primary_count
        min_count = max(
            MIN_OBSERVATION_COUNT, WORKING_SET_PER_VARIABLE * primary_count / MAX_WORKING_SET_FRACTION
        )
        if count < min_count or block.P.nnz or block.cones != (Cones(ConeKind.NONNEGATIVE, 2 * count),):
            return False
        A = block.A
        entries = np.flatnonzero(A.indices >= primary_count)
        return bool(
            np.array_equal(np.searchsorted(entries, A.indptr), np.arange(2 * count + 1))  # one in each row
            and (np.bincount(A.indices[entries] - primary_count, minlength=count) == 2).all()
            and (A.data[entries] < 0).all()
            and (block.c[primary_count:] > 0).all()
        )

    def compute_residuals(self, x: Array) -> Array:
        return self.slopes @ x[: len(self.gradient)] - self.intercepts

    def linearize_smoothed(self, residuals: Array, bandwidth: float) -> tuple[Matrix, Array]:
        """Return an approximate Hessian, and the gradient, of the loss with Huber's function for |r|."""
        distances = np.abs(residuals)
        curvatures = np.where(distances > bandwidth, OUTER_CURVATURE, 1.0) / distances.clip(bandwidth)
        factor = self.slopes * np.sqrt(self.scales * curvatures)[:, None]
        gradient = self.gradient + (self.scales * (residuals / bandwidth).clip(-1, 1)) @ self.slopes
        return sp.csr_array(factor.T @ factor), gradient

    def compute_fixed_duals(self, residuals: Array, working_mask: Array) -> Array:
        """Return the dual of each row if the signs outside the working set are fixed, and 0 inside it."""
        tight_rows = np.where(residuals > 0, *self.pair_rows)[~working_mask]
        duals = np.zeros(len(self.tight_duals))
        duals[tight_rows] = self.tight_duals[tight_rows]
        return duals

    def restrict_block(self, working_mask: Array, fixed_duals: Array) -> Block:
        """Return the block of the working set. The other rows are in its cost, up to a constant."""
        block = self.block
        rows = np.flatnonzero(working_mask[self.observations])
        columns = np.flatnonzero(np.append(np.ones(len(self.gradient), bool), working_mask))
        tight_rows = np.flatnonzero(fixed_duals)
        fixed_gradient = fixed_duals[tight_rows].astype(np.longdouble) @ block.A[tight_rows]  # nearly cancels
        c = (block.c[columns] + fixed_gradient[columns]).astype(float)
        P = sp.csr_array((len(c), len(c)))
        cones = (Cones(ConeKind.NONNEGATIVE, len(rows)),)
        return Block(P, c, 0.0, block.A[rows][:, columns], block.b[rows], cones)

    def compute_lower_bounds(self, x: Array) -> Array:
        """Return the lower bound that each row puts on its t."""
        primary_values = np.append(x[: len(self.gradient)], np.zeros(self.pair_rows.shape[1]))
        return (self.block.A @ primary_values - self.block.b) / self.pivots


@dataclass(frozen=True, eq=False)
class ScreeningSolver(ConicSolver):
    """Solves a program whose loss is a `PiecewiseLinearLoss` on a working set of its observations."""

    loss: PiecewiseLinearLoss = field(kw_only=True)

    def solve(
        self,
        hyperparameters: Hyperparameters,
        warm_start: ConicSolution | None = None,
        program: ConeProgram | None = None,
        *,
        break_ties: bool = True,
    ) -> ConicSolution:
        if program is None:
            with suppress(SolveError):
                return self._solve_screened(hyperparameters, warm_start, break_ties)
        return super().solve(hyperparameters, warm_start, program, break_ties=break_ties)

    @cached_property
    def _working_set_size(self) -> int:
        return max(MIN_WORKING_SET_SIZE, WORKING_SET_PER_VARIABLE * len(self.magnitudes))

    @cached_property
    def _term_solver(self) -> ConicSolver:
        """The solver of the terms and the constraints, with a loss of 0."""
        count = len(self.magnitudes)
        loss = Block(
            sp.csr_array((count, count)), np.zeros(count), 0.0, sp.csr_array((0, count)), np.zeros(0)
        )
        return ConicSolver(self.parametric.replace_loss(loss), self.magnitudes)

    @cached_property
    def _reference_scaling(self) -> Scaling:
        return compute_scaling(self.parametric.rows, self.reference_magnitudes)

    def _solve_screened(
        self, hyperparameters: Hyperparameters, warm_start: ConicSolution | None, break_ties: bool
    ) -> ConicSolution:
        loss = self.loss
        residuals, bandwidth = self._estimate_residuals(hyperparameters, warm_start)
        distances = np.abs(residuals)
        working_mask = distances <= bandwidth
        repair_count = 0
        while (size := int(np.count_nonzero(working_mask))) <= MAX_WORKING_SET_FRACTION * len(distances):
            fixed_duals = loss.compute_fixed_duals(residuals, working_mask)
            parametric = self.parametric.replace_loss(loss.restrict_block(working_mask, fixed_duals))
            solver = ConicSolver(parametric, self.magnitudes, self.term_matrices, self.tie_matrices)
            with suppress(UnboundedError):
                solution = solver.solve(hyperparameters, break_ties=break_ties)
                bounds = loss.compute_lower_bounds(solution.point.x)[loss.pair_rows]
                margins = (
                    SIGN_MARGIN * self._reference_scaling.columns[len(self.magnitudes) :][: len(distances)]
                )
                wrong_mask = (np.sign(residuals) * (bounds[0] - bounds[1]) <= margins) & ~working_mask
                if not wrong_mask.any():
                    return self._expand_solution(
                        hyperparameters, solution, working_mask, bounds.max(axis=0), fixed_duals
                    )
                if np.count_nonzero(wrong_mask) <= size and repair_count < MAX_REPAIRS:
                    working_mask |= wrong_mask
                    repair_count += 1
                    continue
            size = WORKING_SET_GROWTH * max(size, MIN_WORKING_SET_SIZE)
            working_mask |= distances <= np.partition(distances, size)[size]
            repair_count = 0
        raise SolveError("too many residuals are near 0")

    def _estimate_residuals(
        self, hyperparameters: Hyperparameters, warm_start: ConicSolution | None
    ) -> tuple[Array, float]:
        """Return the residuals after the Newton steps, and the bandwidth that contains the working set."""
        loss = self.loss
        count = len(self.magnitudes)
        terms = self._term_solver.parametric.instantiate(hyperparameters)
        magnitudes = self._term_solver.propagate(next(self.iter_magnitudes(hyperparameters)))
        scaling = compute_scaling(terms, magnitudes)
        x = np.zeros(len(terms.c))
        if warm_start is not None:
            x[:count] = warm_start.point.x[:count]
        residuals = loss.compute_residuals(x)
        min_bandwidth, median = self._compute_bandwidths(residuals)
        bandwidth = median if warm_start is None else max(median / MAX_BANDWIDTH_REDUCTION, min_bandwidth)
        for step_index in range(MAX_NEWTON_STEPS):
            hessian, gradient = loss.linearize_smoothed(residuals, bandwidth)
            hessian.resize(terms.P.shape)
            c = terms.c - hessian @ x
            c[:count] += gradient
            model = replace(terms, P=terms.P + hessian, c=c)
            scaling = scaling._replace(objective=compute_objective_unit(model, scaling.columns))
            direction = solve_with_clarabel(scaling.scale_program(model)).x * scaling.columns - x
            change = loss.slopes @ direction[:count]
            # The start need not be feasible, so the first step is a full one.
            length = (
                self._search_line(terms, x, direction, residuals / bandwidth, change, bandwidth)
                if step_index
                else 1.0
            )
            x += length * direction
            residuals += length * change
            step_size = float(np.median(np.abs(change))) / CONVERGED_STEP
            min_bandwidth, median = self._compute_bandwidths(residuals)
            if max(step_size, bandwidth / 2) <= min_bandwidth:
                break
            # A wider bandwidth would move the minimizer back, and the steps could cycle.
            bandwidth = min(max(length * step_size, bandwidth / MAX_BANDWIDTH_REDUCTION), bandwidth, median)
            bandwidth = max(bandwidth, min_bandwidth)
        return residuals, min_bandwidth

    def _compute_bandwidths(self, residuals: Array) -> tuple[float, float]:
        """Return the bandwidths that contain the working set, and half of the nonzero residuals."""
        size = self._working_set_size
        distances = np.sort(np.abs(residuals))
        median = distances[(distances.searchsorted(0, "right") + len(distances) - 1) // 2]
        if not 0 < median < np.inf:
            raise SolveError("the residuals are 0 or not finite")
        return max(distances[size], MIN_TIED_BANDWIDTH * median * 2 * size / len(distances)), median

    def _search_line(
        self, terms: ConeProgram, x: Array, direction: Array, ratios: Array, change: Array, bandwidth: float
    ) -> float:
        """Return the step length in (0, 1] that minimizes the smoothed objective. `ratios` is r / h."""
        loss = self.loss
        slope = (terms.P @ x + terms.c) @ direction + loss.gradient @ direction[: len(loss.gradient)]
        curvature = direction @ (terms.P @ direction)
        weights = loss.scales * change
        length = 1.0
        initial_derivative = slope + weights @ ratios.clip(-1, 1)
        for _ in range(LINE_SEARCH_STEPS):
            derivative = (
                slope + length * curvature + weights @ (ratios + length / bandwidth * change).clip(-1, 1)
            )
            if initial_derivative >= 0 or derivative <= -initial_derivative / 4:
                break
            length *= initial_derivative / (initial_derivative - derivative)  # the secant's root
        return length

    def _expand_solution(
        self,
        hyperparameters: Hyperparameters,
        restricted: ConicSolution,
        working_mask: Array,
        losses: Array,
        fixed_duals: Array,
    ) -> ConicSolution:
        """Return the solution of the whole program, given the t and the duals outside the working set."""
        program = self.parametric.instantiate(hyperparameters)
        count = len(self.magnitudes)
        column_mask = np.ones(len(program.c), bool)
        column_mask[count : count + len(losses)] = working_mask
        row_mask = np.ones(len(program.b), bool)
        row_mask[: len(fixed_duals)] = working_mask[self.loss.observations]
        reference = self._reference_scaling
        point = Point(
            _merge_values(np.append(np.zeros(count), losses), restricted.point.x, column_mask),
            _merge_values(fixed_duals, restricted.point.z, row_mask),
        )
        columns = _merge_values(reference.columns, restricted.scaling.columns, column_mask)
        rows = _merge_values(reference.rows, restricted.scaling.rows, row_mask)
        scaling = Scaling(columns, rows, compute_objective_unit(program, columns))
        solution = self.certify_point(program, scaling, scaling.scale_point(point))
        return replace(solution, lam=restricted.lam, dual_values=restricted.dual_values)


def _merge_values(defaults: Array, values: Array, mask: Array) -> Array:
    """Return a vector with `values` in `mask`, and `defaults` elsewhere."""
    merged = np.resize(defaults, len(mask))
    merged[mask] = values
    return merged
