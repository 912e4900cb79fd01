"""The set of multipliers for which feasible duals exist, as a linear program or, with groups, a cone program.

It is the projection onto lam of  sum D'(lam subgradient + u) = -gradient,  |u| <= lam.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import null_space

from l1forms.errors import SolveError
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.optimality.face import Face
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import GroupPenalty
from l1forms.problem.problem import Iterate, Problem
from l1forms.problem.tolerances import ACCEPTABLE_TOLERANCE
from l1forms.solvers.overlapping_groups import minimize_max_group_norm
from l1forms.solvers.registry import MAX_SHORT_TREND_LENGTH
from l1forms.solvers.weight_capping import DUAL_MARGIN, MAX_WEIGHT_RATIO, estimate_max_duals
from l1forms.utils.typing import Array

MAX_SIMPLEX_ROWS = 2000  # active rows, beyond which the simplex method is slow
MAX_SHORT_CHAIN_LENGTH = 500
DEPENDENCE_TOLERANCE = 1e-11  # of a singular value of the norms' scaled gradients
ZERO_LAM_TOLERANCE = 1e-10  # of a multiplier in its own unit


class _Program(NamedTuple):
    """CVXPY expressions, each in units of a float."""

    lam: dict[int, Any]  # by term
    duals: dict[int, tuple[Any, float]]  # by block, for its active rows, with their unit
    constraints: list[Any]


class MultiplierSet:
    """The valid multipliers of some terms, as lam + unit * (directions @ x). Other terms keep their lam."""

    def __init__(self, face: Face, term_indices: list[int]) -> None:
        self._face = face
        self._term_indices = term_indices
        term_count = len(term_indices)
        G = np.array([face.compute_norm_gradient(index) for index in term_indices])
        G = G.reshape(term_count, face.basis.shape[1]).T
        G = (
            G
            / replace_zeros(face.error_bounds.compute_reduced_tolerance(ACCEPTABLE_TOLERANCE, face.basis))[
                :, None
            ]
        )
        gradient_norms = np.linalg.norm(G, axis=0)
        units = np.array(
            [face.iterate.lam[index] or self._estimate_lam_scale(index) for index in term_indices]
        )
        self._units = dict(zip(term_indices, units))
        scale = np.where(gradient_norms > 0, gradient_norms, 1 / units)
        directions = np.eye(term_count)
        if G.any():
            directions = null_space(np.linalg.qr(G / scale, mode="r"), DEPENDENCE_TOLERANCE)
        directions = directions * (np.abs(directions) > DEPENDENCE_TOLERANCE) / (scale * units)[:, None]
        self.directions = dict(zip(term_indices, directions / np.abs(directions).max(axis=0, initial=0)))
        self._dimension = directions.shape[1]
        zero_radius_count = sum(face.hyperparameters.radius[index] == 0 for index in term_indices)
        # Then each multiplier is unique or, for a radius of 0, at least the largest of its unique duals.
        self.is_trivial = not directions.size or (
            face.stacked_operator.has_independent_rows and self._dimension == zero_radius_count
        )

    def minimize_lam(self, term_index: int) -> float:
        if iterate := self._minimize_by_structure():
            return iterate.lam[term_index]
        lam = self._optimize_lam(term_index, sign=1)
        if lam is None:
            raise SolveError("The minimum multiplier was not found.")
        return lam

    def maximize_lam(self, term_index: int) -> float:
        lam = self._optimize_lam(term_index, sign=-1)
        return np.inf if lam is None else lam

    def find_minimum(self) -> Iterate:
        """Return the iterate with the lexicographically smallest multipliers, to the program's accuracy."""
        if iterate := self._minimize_by_structure():
            return iterate
        program = self._build_program()
        iterate = self._face.iterate.copy()
        for position, term_index in enumerate(self._term_indices):
            if not _solve_program(program, program.lam[term_index]):
                if position:
                    break  # the earlier terms' minima determine the rest
                raise SolveError("The minimum multiplier was not found.")
            program.constraints.append(program.lam[term_index] <= program.lam[term_index].value)
            for index, lam in program.lam.items():
                iterate.lam[index] = (
                    float(lam.value * self._units[index]) if lam.value > ZERO_LAM_TOLERANCE else 0.0
                )
            for index, (u, unit) in program.duals.items():
                iterate.duals[index] = np.zeros(len(iterate.active_masks[index]))
                iterate.duals[index][self._face.stacked_operator.active_masks[index]] = unit * u.value
        return iterate

    def _optimize_lam(self, term_index: int, sign: int) -> float | None:
        program = self._build_program()
        if not _solve_program(program, sign * program.lam[term_index]):
            return None
        return max(float(program.lam[term_index].value), 0.0) * self._units[term_index]

    def _minimize_by_structure(self) -> Iterate | None:
        """Return the minimum for a single term of radius 0, if the structure of D gives it directly."""
        problem = self._face.problem
        iterate = self._face.iterate.copy()
        term_index = self._term_indices[0]
        penalty = problem.penalties[term_index]
        D = penalty.operator
        has_other_duals = any(
            mask.any() and (iterate.lam[index] > 0 or index >= len(problem.penalties))
            for index, mask in enumerate(iterate.active_masks)
            if index != term_index
        )
        if len(self._term_indices) > 1 or self._face.hyperparameters.radius[term_index]:
            return None
        if has_other_duals:
            return self._minimize_with_bounds() or self._minimize_with_shape_constraints()
        if isinstance(penalty, GroupPenalty):
            duals = minimize_max_group_norm(penalty, iterate.duals[term_index])
            if duals is None:
                return None
            iterate.lam[term_index] = float(penalty.compute_group_norms(duals).max())
            iterate.duals[term_index] = duals
            return iterate
        if penalty.is_curved:
            return None
        if D.shape[0] < MAX_SIMPLEX_ROWS and not isinstance(D, CyclicOperator):
            return None
        from l1forms.solvers.total_variation.lam_max import minimize_max_dual

        gradient = problem.add_adjoints(iterate.compute_scaled_subgradients(), self._face.loss_gradient)
        duals = minimize_max_dual(D, iterate.duals[term_index], -gradient)
        if duals is None:
            return None
        iterate.lam[term_index] = float(np.abs(duals).max())
        iterate.duals[term_index] = duals
        return iterate

    def _minimize_with_bounds(self) -> Iterate | None:
        """Return the minimum for a single term and bounds, if each has at most one row for a coefficient.

        The bounds cancel what they can of the gradient, and the term's duals cancel the rest.
        """
        problem = self._face.problem
        iterate = self._face.iterate.copy()
        constraints = problem.constraints
        if constraints is None or constraints.fixed_row_count or len(problem.penalties) > 1:
            return None
        null_spaces = []
        for block, mask in zip(problem.row_blocks, iterate.active_masks):
            if not isinstance(block.operator, SelectionOperator):
                return None
            null_spaces.append(block.operator.compute_null_space(mask))
        if not all(space.has_independent_rows for space in null_spaces):
            return None
        residual = -self._face.loss_gradient
        bound_duals = constraints.project_duals(
            null_spaces[1].solve_duals(residual), 0.0, iterate.subgradients[1]
        )
        duals = null_spaces[0].solve_duals(residual - constraints.operator.rmatvec(bound_duals))
        iterate.duals = [duals, bound_duals]
        iterate.lam[0] = float(problem.penalties[0].compute_group_norms(duals).max(initial=0))
        return iterate

    def _minimize_with_shape_constraints(self) -> Iterate | None:
        """Return the minimum for a signal whose only term and constraints are on differences."""
        face = self._face
        problem = face.problem
        if not is_shape_constrained_trend(problem):
            return None
        from l1forms.solvers.interior_point.lam_max import compute_min_duals

        iterate = face.iterate.copy()
        duals = compute_min_duals(problem, iterate, face.loss_gradient)
        if duals is None:
            return None
        free_rows = problem.stack_active_rows(
            [iterate.active_masks[0] & duals[0].any(), iterate.active_masks[1]]
        )
        steps = free_rows.solve_duals(-problem.add_adjoints(duals, face.loss_gradient))
        iterate.duals = [u + step for u, step in zip(duals, steps)]
        iterate.lam[0] = float(np.abs(iterate.duals[0]).max())
        return iterate

    def _estimate_lam_scale(self, term_index: int) -> float:
        """Return the lam at which a term's gradient has the size of the loss's."""
        face = self._face
        row_sizes = np.abs(face.iterate.subgradients[term_index]) + face.iterate.active_masks[term_index]
        term_scale = face.problem.penalties[term_index].operator.abs_rmatvec(row_sizes)
        loss_scale = np.abs(face.loss_gradient).max()
        if not loss_scale:
            loss_scale = face.problem.quadratic.compute_gradient_scale(face.iterate.coef).max()
        return float(loss_scale / term_scale.max()) if loss_scale and term_scale.any() else 1.0

    def _get_block_unit(self, block_index: int) -> float:
        iterate = self._face.iterate
        if block_index in self._units:
            return self._units[block_index]
        if 0 < iterate.lam[block_index] < np.inf:
            return iterate.lam[block_index]
        return np.abs(iterate.duals[block_index]).max(initial=0) or max(self._units.values())

    def _compute_row_units(self, block_index: int, unit: float, column_scales: Array) -> Array:
        """Return the size of each row's dual in `unit`, given the earlier blocks' `column_scales`."""
        problem = self._face.problem
        block = problem.row_blocks[block_index]
        D = block.operator
        if not self._face.stacked_operator.active_masks[block_index].any():
            return np.ones(D.shape[0])
        if isinstance(block, Constraints):  # its current size, or the size that offsets the penalties' duals
            offsetting_duals = D.abs_matvec(column_scales) / D.abs_matvec(np.ones(problem.design.p)) ** 2
            return replace_zeros(
                np.maximum(np.abs(self._face.iterate.duals[block_index]), offsetting_duals) / unit
            )
        if D.weight_ratio > MAX_WEIGHT_RATIO:  # a row of huge weight has a tiny dual
            return np.minimum(replace_zeros(estimate_max_duals(problem.quadratic, block)) / unit, 1.0)
        return np.ones(D.shape[0])

    def _build_program(self) -> _Program:
        import cvxpy as cp

        problem = self._face.problem
        iterate = self._face.iterate
        x = cp.Variable(self._dimension)
        lam = {
            index: iterate.lam[index] / unit + self.directions[index] @ x
            for index, unit in self._units.items()
        }
        program = _Program(lam, {}, [expression >= 0 for expression in lam.values()])
        gradient_change = 0
        column_scales = np.zeros(problem.design.p)
        for index, block in enumerate(problem.row_blocks):
            D = block.operator
            active_mask = self._face.stacked_operator.active_masks[index]
            subgradient = iterate.subgradients[index]
            unit = self._get_block_unit(index)
            row_units = self._compute_row_units(index, unit, column_scales)
            row_scales = active_mask * row_units
            if index in lam:
                row_scales += np.abs(subgradient)
                gradient_change += np.outer(unit * D.rmatvec(subgradient), self.directions[index]) @ x
            column_scales += unit * D.abs_rmatvec(row_scales)
            if not active_mask.any():
                continue
            active_rows = np.flatnonzero(active_mask)
            scaled_duals = cp.Variable(len(active_rows))
            u = cp.multiply(row_units[active_rows], scaled_duals)
            program.duals[index] = u, unit
            gradient_change += (unit * D.matrix[active_rows].T) @ (
                u - iterate.duals[index][active_rows] / unit
            )
            if isinstance(block, Constraints):
                program.constraints.append(cp.multiply(subgradient[active_rows], scaled_duals) >= 0)
                continue
            is_heavy = row_units[active_rows] < 1
            if isinstance(D, GraphOperator) and is_heavy.any():
                # A larger flow would only circulate, and add its rounding error to the rest.
                program.constraints.append(cp.abs(scaled_duals[is_heavy]) <= DUAL_MARGIN)
            limit = lam.get(index, iterate.lam[index] / unit)
            if isinstance(block, GroupPenalty):
                stacks = block.select_rows(active_rows).stack_by_group_size(u)
                program.constraints.extend(cp.norm(stack, axis=1) <= limit for stack in stacks)
            elif iterate.lam[index] < np.inf:
                bounded_duals = cp.multiply(np.where(block.get_unbounded_mask()[active_rows], 0.0, 1.0), u)
                program.constraints.extend([bounded_duals <= limit, bounded_duals >= -limit])
        program.constraints.append(sp.diags_array(1 / replace_zeros(column_scales)) @ gradient_change == 0)
        return program


def is_shape_constrained_trend(problem: Problem) -> bool:
    """Return whether a long signal has constraints, one L1 term, and a chain or a trend in either."""
    if problem.constraints is None or len(problem.penalties) != 1 or problem.penalties[0].is_curved:
        return False
    order = max(D.order for D in problem.operators)
    max_length = MAX_SHORT_TREND_LENGTH if order > 1 else MAX_SHORT_CHAIN_LENGTH
    return isinstance(problem.quadratic, SignalModel) and order > 0 and problem.design.p > max_length


def _solve_program(program: _Program, objective: Any) -> bool:
    """Minimize `objective`, and return whether the variables hold a solution."""
    import cvxpy as cp

    from l1forms.solvers.backends import run_backend

    cvxpy_problem = cp.Problem(cp.Minimize(objective), program.constraints[:])
    is_small = sum(u.size for u, _ in program.duals.values()) < MAX_SIMPLEX_ROWS
    return run_backend(cvxpy_problem, "highs" if is_small and cvxpy_problem.is_lp() else "clarabel")
