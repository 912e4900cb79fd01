"""An interior point of a long signal's linear program, such as a quantile trend, by the Riccati recursion.

Each variable t other than the coefficients b is the maximum of two affine functions, which is their mean plus
half the absolute value of their difference. If those differences and the constraints are `NestedDifferences`,
the program is an `L1Program` without curvature. Clarabel is slower on it, and stalls on a long trend.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.errors import SolveError
from l1forms.linalg.nested_differences import match_nested_differences
from l1forms.linalg.operator import scatter_values
from l1forms.linalg.structure_detection import to_canonical_csr
from l1forms.optimality.conic.program import ConeProgram, ParametricProgram, Point
from l1forms.optimality.conic.scaling import compute_scaling
from l1forms.optimality.conic.solution_sets import MAX_WARM_FACTORIZATIONS
from l1forms.optimality.conic.solver import ConicSolution, ConicSolver, ScaledInstance
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.typing import Array, Matrix

MIN_POINT_COUNT = 1000  # a shorter signal does not repay the time to load compiled loops


@dataclass(frozen=True, eq=False)
class SignalSolver(ConicSolver):
    """`spacings` are those of the trend of highest order."""

    spacings: Sequence[Array] = field(kw_only=True)

    def solve(
        self,
        hyperparameters: Hyperparameters,
        warm_start: ConicSolution | None = None,
        program: ConeProgram | None = None,
        *,
        break_ties: bool = True,
    ) -> ConicSolution:
        if program is None:
            program = self.parametric.instantiate(hyperparameters)
            if program.is_polyhedral and not (program.P.nnz or program.quadratic_rows):
                scaling = compute_scaling(program, self.reference_magnitudes)
                instance = self.scale_instance(hyperparameters, program, scaling, warm_start, break_ties)
                if solution := self.refine_warm_start(instance, warm_start) or self._solve_cold(instance):
                    return solution
                warm_start = None
        return super().solve(hyperparameters, warm_start, program, break_ties=break_ties)

    def _solve_cold(self, instance: ScaledInstance) -> ConicSolution | None:
        unit = float(self.magnitudes.max())
        with suppress(SolveError):
            if estimate := _solve_signal(self.parametric, instance.hyperparameters, self.spacings, unit):
                point = instance.scaling.scale_point(estimate[0])
                return self._finish(instance, point, estimate[1], MAX_WARM_FACTORIZATIONS)
        return None


class _AbsoluteValues(NamedTuple):
    """The variables t = `means` b - `mean_limits` + |`halves` b - `half_limits`|, each with two `pair_rows`.

    `columns` lists the t of the loss and of each term, in whose objectives they have the weights `costs`.
    `constraint_rows` are the other rows, with the inequalities first.
    """

    pair_rows: Array
    means: Matrix
    mean_limits: Array
    halves: Matrix
    half_limits: Array
    columns: list[Array]
    costs: Array
    constraint_rows: Array

    def select_columns(self, block_indices: Sequence[int]) -> Array:
        return np.concatenate([np.zeros(0, int), *(self.columns[k] for k in block_indices)])


def _find_absolute_values(parametric: ParametricProgram) -> _AbsoluteValues | None:
    """Return the program's structure, or None unless the loss has this form and each term is an L1 norm."""
    program = parametric.rows
    p = parametric.primary_count
    epigraph = sp.csc_array(program.A[:, p:])
    epigraph.eliminate_zeros()
    epigraph_counts = np.bincount(epigraph.indices, minlength=len(program.b))
    if (np.diff(epigraph.indptr) != 2).any() or (epigraph.data != -1).any():
        return None
    if (epigraph_counts > program.inequality_mask).any():
        return None
    pair_rows = epigraph.indices.reshape(-1, 2).T
    first, second = (program.A[rows][:, :p] for rows in pair_rows)
    first_limits, second_limits = program.b[pair_rows]
    costs = np.array([objective.c[p:] for objective in (parametric.loss, *parametric.terms)])
    if (costs < 0).any() or (np.count_nonzero(costs, axis=0) != 1).any() or not costs[0].any():
        return None
    is_asymmetric = (abs(first + second).sum(axis=1) != 0) | (first_limits + second_limits != 0)
    if any(term.c[:p].any() or term.constant or term.c[p:] @ is_asymmetric for term in parametric.terms):
        return None
    constraint_rows = np.flatnonzero(epigraph_counts == 0)
    return _AbsoluteValues(
        pair_rows,
        (first + second) / 2,
        (first_limits + second_limits) / 2,
        (first - second) / 2,
        (first_limits - second_limits) / 2,
        [np.flatnonzero(row) for row in costs],
        costs.sum(axis=0),
        constraint_rows[np.argsort(program.equality_mask[constraint_rows], kind="stable")],
    )


def _solve_signal(
    parametric: ParametricProgram, hyperparameters: Hyperparameters, spacings: Sequence[Array], unit: float
) -> tuple[Point, Array] | None:
    """Return an approximate KKT point and its active rows, or None if the program has another structure.

    The solver gets b in multiples of `unit`, and an objective in which the loss's rows have weights near 1.
    """
    from l1forms.solvers.interior_point import mehrotra
    from l1forms.solvers.interior_point.kkt import Hessian
    from l1forms.solvers.interior_point.riccati import build_riccati_solver

    form = _find_absolute_values(parametric)
    if form is None or any(radius and radius < 0 for radius in hyperparameters.radius):
        return None
    program = parametric.rows
    p = parametric.primary_count
    loss_unit = float(parametric.loss.c[p:] @ abs(form.halves).sum(axis=1)) / p
    lam = [1.0, *(value and value / loss_unit for value in hyperparameters.lam)]
    radii = [None, *(radius and radius / unit for radius in hyperparameters.radius)]
    l1_blocks = [k for k, columns in enumerate(form.columns) if (lam[k] or radii[k]) and len(columns)]
    zero_blocks = [k for k, radius in enumerate(radii) if radius == 0]
    l1_columns = form.select_columns(l1_blocks)
    zero_columns = form.select_columns(zero_blocks)
    weights = form.costs.copy()
    weights[form.columns[0]] /= loss_unit
    rows = sp.diags_array(weights) @ form.halves
    offsets = weights * form.half_limits / unit
    constraint_matrix = program.A[form.constraint_rows][:, :p]
    D = to_canonical_csr(sp.vstack([rows[l1_columns], constraint_matrix, rows[zero_columns]]))
    differences = match_nested_differences(D, spacings) if np.diff(D.indptr).all() else None
    if differences is None:
        return None
    H = Hessian(sp.eye_array(p, format="csr"), scale=0.0)
    l1_program = mehrotra.L1Program(
        H,
        -(parametric.loss.c[:p] + parametric.loss.c[p:] @ form.means) / loss_unit,
        max(p, np.abs(offsets).sum()),
        D,
        [len(form.columns[k]) for k in l1_blocks],
        Hyperparameters(tuple(lam[k] for k in l1_blocks), tuple(radii[k] for k in l1_blocks)),
        np.append(program.b[form.constraint_rows] / unit, offsets[zero_columns]),
        int(np.count_nonzero(program.inequality_mask[form.constraint_rows])),
        gap_tolerance=mehrotra.SPLINE_GAP_TOLERANCE,
        differences=differences,
        offsets=offsets[l1_columns],
    )
    solution = mehrotra.solve_program(l1_program, build_riccati_solver(H, differences))
    if not solution.is_accurate:
        return None

    is_constraint = np.zeros(D.shape[0], bool)
    is_constraint[len(l1_columns) :][: len(form.constraint_rows)] = True
    columns = np.append(l1_columns, zero_columns)
    duals = scatter_values(loss_unit * solution.duals[~is_constraint], columns, len(weights))
    zero_mask = scatter_values(solution.active_mask[~is_constraint], columns, len(weights))
    multipliers = np.zeros(len(form.columns))
    multipliers[l1_blocks] = loss_unit * solution.lam
    multipliers[zero_blocks] = [np.abs(duals[form.columns[k]]).max(initial=0) for k in zero_blocks]
    dual_limits = np.zeros(len(weights))
    for multiplier, block_columns in zip(multipliers, form.columns):
        dual_limits[block_columns] = multiplier
    coef = unit * solution.coef
    values = (form.halves @ coef - form.half_limits) * ~zero_mask
    is_positive = np.where(dual_limits > 0, duals, values) > 0
    z = np.append(np.zeros(len(program.b)), multipliers[[radius is not None for radius in radii]])
    active_mask = z > 0
    active_mask[form.pair_rows] = zero_mask | np.array([is_positive, ~is_positive])
    active_mask[form.constraint_rows] = solution.active_mask[is_constraint]
    z[form.pair_rows] = (weights * (dual_limits + np.array([duals, -duals])) / 2).clip(0)
    z[form.constraint_rows] = loss_unit * solution.duals[is_constraint]
    x = np.append(coef, form.means @ coef - form.mean_limits + np.abs(values))
    return Point(x, z * active_mask), active_mask
