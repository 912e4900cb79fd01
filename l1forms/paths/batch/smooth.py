"""A grid of a likelihood with L1 and squared terms and constraints, on a tall X.

Each point is extrapolated from the previous ones, and corrected by proximal Newton steps. A Hessian serves
until its steps contract slowly, so the models differ only in the linear term c of `pivoting`. A change of c
shifts both bounds of each coefficient's dual. One tableau therefore solves them all, mostly without a pivot.

The steps end when c is constant. The KKT conditions of the last model are then those of the true loss.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from l1forms.errors import SolveError
from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import (
    MIN_DAMPING,
    LocalModel,
    build_gram_model,
    compute_hessian,
    fits_float32,
)
from l1forms.optimality.newton.route import NewtonRoute
from l1forms.optimality.optimum import NoMinimizerError
from l1forms.paths.batch import pivoting
from l1forms.paths.batch.predictor import Predictor
from l1forms.problem.problem import Hyperparameters, Problem
from l1forms.problem.row_table import TableDesign
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.utils.typing import Array

MAX_TABLEAU_ROWS = 500
MAX_DENSIFIED_ENTRIES = 2_000_000  # of a sparse X that has no table
MAX_PREDICTOR_DEGREE = 3
MAX_HESSIANS = 12  # at one point
MAX_STEPS_PER_HESSIAN = 12
MAX_REUSE_STEPS = 6  # a Hessian that needs more at one point does not serve the next
MAX_DRIFT = 0.2  # the change of eta after which a new Hessian costs less than the steps that it saves
MAX_CONTRACTION = 0.2  # likewise, the ratio of consecutive steps
MAX_FINAL_SIZE = 1e-9  # of a step; near separation, a negligible gradient does not imply a small one
MIN_FLOAT32_RCOND = 1e-3  # of X'X; the rounding of its Hessian then barely slows the steps
MAX_FAILURES = 3


class Minimizer(NamedTuple):
    """Canonical coefficients and their center, as in an `Optimum`."""

    coef: Array
    center: float


def solve_smooth_grid(
    route: NewtonRoute, grid: Sequence[Hyperparameters], solver: str
) -> list[Minimizer | None]:
    """Return the minimizer at each penalized point, or None where it is not proved optimal and unique.

    `route` solves the first point, which shows that a minimizer exists wherever every lam is positive.
    """
    minimizers: list[Minimizer | None] = [None] * len(grid)
    lams = np.array([point.lam for point in grid], float)
    indices = np.flatnonzero(((lams > 0) & (lams < np.inf)).all(axis=1)).tolist()
    if len(indices) < pivoting.MIN_POINTS_FOR_FEW_ROWS or (corrector := _build_corrector(route)) is None:
        return minimizers
    try:
        first = route.solve_problem(grid[indices[0]], solver)
    except NoMinimizerError, SolveError:
        return minimizers
    state = np.append(first.coef * corrector.scales, first.center)
    predictor = Predictor(MAX_PREDICTOR_DEGREE)
    failure_count = 0
    for index in pivoting.order_points(lams, indices).tolist():
        predicted = predictor.predict_state(lams[index].tolist())
        minimizer = minimizers[index] = corrector.solve_point(
            lams[index], state if predicted is None else predicted
        )
        if minimizer is not None:
            state = np.append(minimizer.coef * corrector.scales, minimizer.center)
            predictor.append_state(state)
        elif (failure_count := failure_count + 1) < MAX_FAILURES:
            predictor = Predictor(MAX_PREDICTOR_DEGREE)
        else:
            break
    return minimizers


def _build_corrector(route: NewtonRoute) -> _Corrector | None:
    """Return the corrector, or None if it is slow, or if X is wide or ill conditioned."""
    structure = route.structure
    objective = route.objective
    design = objective.design
    row_count = pivoting.count_tableau_rows(structure)
    if objective.is_signal or row_count is None or row_count > MAX_TABLEAU_ROWS or design.p >= design.n:
        return None
    if design.is_sparse and not isinstance(design, TableDesign):
        if design.n * design.p > MAX_DENSIFIED_ENTRIES:
            return None
        dense_design = replace(design, stored_matrix=design.matrix.toarray(order="F"), is_sparse=False)
        objective = replace(objective, design=dense_design)
    rows = pivoting.build_tableau_rows(structure)
    reduction = structure.quadratic.column_reduction
    if reduction is None or pivoting.is_badly_scaled(rows):
        return None
    has_full_rank = len(reduction.kept_indices) == design.p
    is_rounded = has_full_rank and reduction.rcond > MIN_FLOAT32_RCOND and fits_float32(design)
    return _Corrector(objective, structure, rows, has_full_rank, np.float32 if is_rounded else float)


class _Corrector:
    """A state has the coefficients times `scales`, and then the center, so it is in the units of eta."""

    def __init__(
        self,
        objective: SmoothObjective,
        structure: Problem,
        rows: pivoting.TableauRows,
        has_full_rank: bool,
        hessian_type: type,
    ) -> None:
        self.objective = objective
        self.rows = rows
        self.may_have_ties = structure.breaks_ties and not has_full_rank
        self.hessian_type = hessian_type
        self.squared_grams = pivoting.compute_squared_grams(structure)
        self.scales = rows.column_scales / np.sqrt(objective.design.weight_sum)
        self._model: LocalModel | None = None
        self._tableau: _ModelTableau | None = None

    def solve_point(self, lam: Array, state: Array) -> Minimizer | None:
        """Return the minimizer at `lam`, starting from `state`."""
        objective = self.objective
        with np.errstate(all="ignore"), suppress(SolveError):  # an overflow fails the tests
            point = objective.evaluate_point(state[:-1] / self.scales, float(state[-1]))
            for _ in range(MAX_HESSIANS):
                point, is_optimal = self._run_steps(point, lam)
                if is_optimal:
                    return Minimizer(point.coef, point.center)
        self._model = None
        return None

    def _get_tableau(self, point: Point, lam: Array) -> _ModelTableau:
        """Return the tableau of the current Hessian, or of a new one at `point` if that was discarded."""
        objective = self.objective
        if self._model is None:
            hessian = compute_hessian(objective, point, MIN_DAMPING, self.hessian_type)
            self._model = build_gram_model(objective, point, *hessian)
            self._tableau = None
        if self._tableau is None or any(lam[k] != self._tableau.first_lam[k] for k in self.squared_grams):
            unit = self._model.curvature_sum / objective.design.weight_sum
            self._tableau = _ModelTableau(self._model, unit, self.rows, self.squared_grams, lam)
        return self._tableau

    def _run_steps(self, point: Point, lam: Array) -> tuple[Point, bool]:
        """Step with one Hessian, which is discarded if it is slow. Return whether the result is optimal."""
        tableau = self._get_tableau(point, lam)
        model = tableau.model
        gram = model.quadratic.gram
        bounds = tableau.system.compute_bounds(lam[None] / tableau.unit)
        allowances = CERTIFIED_TOLERANCE.data * model.quadratic.compute_gradient_scale(point.coef)
        linear_term = gram.dot(point.coef) - model.reduce_gradient(point)
        previous_size = np.inf
        for step_index in range(MAX_STEPS_PER_HESSIAN):
            if step_index == MAX_REUSE_STEPS:
                self._model = None
            coef = tableau.solve_model(bounds, linear_term)
            point, step_length, size = self.objective.search_line(point, model.build_step(point, coef))
            if step_length < 1:
                break
            previous_term = linear_term
            linear_term = gram.dot(coef) - model.reduce_gradient(point)
            is_centered = abs(point.center_gradient) <= CERTIFIED_TOLERANCE.data * model.term_sum
            is_stationary = is_centered and (np.abs(linear_term - previous_term) <= allowances).all()
            if is_stationary and size <= MAX_FINAL_SIZE:
                tableau.check_solution(self.may_have_ties)
                return point, True
            if size > min(MAX_DRIFT, MAX_CONTRACTION * previous_size):
                break
            previous_size = size
        self._model = None
        return point, False


class _ModelTableau:
    """The Hessian of `model` plus the squared terms at `lam`, over the mean curvature `unit` of the loss."""

    def __init__(
        self,
        model: LocalModel,
        unit: float,
        rows: pivoting.TableauRows,
        squared_grams: dict[int, Array],
        lam: Array,
    ) -> None:
        quadratic = model.quadratic
        gram = quadratic.gram
        self.model = model
        self.unit = unit
        self.first_lam = lam
        self._latest: tuple[Array, ...] = ()  # the outputs, signs and bounds of `solve_model`
        self._first_term = gram.dot(quadratic.anchor) - quadratic.anchor_gradient
        if not (0 < unit < np.inf and np.isfinite(self._first_term).all()):
            raise SolveError("The Hessian overflowed.")
        hessian = sum((2 * lam[index] * squares for index, squares in squared_grams.items()), gram)
        self.system = pivoting.TableauSystem(
            hessian / unit, self._first_term / unit, rows, quadratic.y_norm / unit**0.5
        )
        self._solver = self.system.start_solver(self.system.compute_bounds(lam[None] / unit)[0])

    def solve_model(self, bounds: Array, linear_term: Array) -> Array:
        """Return the minimizer for `linear_term`, and for the `bounds` of `system` at one point."""
        scales = self.system.rows.column_scales
        p = len(scales)
        bounds = bounds.copy()
        bounds[..., :p] -= (linear_term - self._first_term) / (self.unit * scales)
        outputs, signs = self._solver.solve_points(bounds)
        if not len(outputs):
            raise SolveError("The pivoting failed.")
        self._latest = outputs, signs, bounds
        return outputs[0, :p] * (signs[0, :p] != 0) / scales

    def check_solution(self, requires_uniqueness: bool) -> None:
        """Raise SolveError unless the latest minimizer passes a KKT test on the Hessian itself."""
        solutions = self.system.check_solutions(*self._latest)
        if not solutions.is_optimal[0] or (requires_uniqueness and not solutions.is_unique[0]):
            raise SolveError("The minimizer of the model is not proved optimal and unique.")
