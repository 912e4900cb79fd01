"""Whether a curved term reaches a positive minimum radius at a finite lam, or only in the limit.

Let b minimize the rest of the objective over the minimizers of P within the constraints. Keep the constraints
that bind at every minimizer of P, and the groups that are zero at b. In each remaining direction P has the
derivative 0, so no lam cancels a gradient there: lam_max is finite only if b is still optimal once those
directions are free.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from l1forms.optimality.optimum import Optimum, Route
from l1forms.optimality.pipeline import check_feasibility, get_min_radius, minimize_term
from l1forms.optimality.solution_set import (
    ConstraintBlock,
    build_complementarity_blocks,
    find_strongly_active_rows,
)
from l1forms.problem.constraints import Constraints, stack_constraints
from l1forms.problem.problem import Hyperparameters, Problem
from l1forms.problem.tolerances import ROW_TOLERANCE

MIN_OBJECTIVE_DECREASE = 1e-13  # relative
MIN_ROW_CHANGE = 1e-9  # relative to the largest row of D b


def has_unattained_min_radius(
    structure: Problem,
    hyperparameters: Hyperparameters,
    term_index: int,
    build_route: Callable[[Constraints], Route],
) -> bool:
    """Return whether the term's minimum radius is positive, and no finite lam gives it.

    `structure` has the terms and the constraints. `build_route` returns the model's route with other
    constraints.
    """
    penalty = structure.penalties[term_index]
    constraints = structure.constraints
    if constraints is None or not penalty.is_curved or constraints.contains_zero:
        return False
    hyperparameters = hyperparameters.replace_term(term_index, lam=0.0)
    check_feasibility(structure, hyperparameters)
    face = minimize_term(structure, hyperparameters, term_index)
    if not get_min_radius(face, term_index):
        return False
    masks = find_strongly_active_rows(face)
    limits = constraints.get_active_bounds(face.iterate.subgradients[-1])
    binding_block = (
        constraints.operator.matrix,
        np.where(masks[-1], limits, constraints.lower),
        np.where(masks[-1], limits, constraints.upper),
    )

    def solve_within(blocks: list[ConstraintBlock]) -> Optimum:
        stacked = stack_constraints([*blocks, binding_block])
        assert stacked is not None
        route = build_route(replace(stacked, fixed_row_count=constraints.fixed_row_count))
        return route.solve_problem(hyperparameters)

    def compute_objective(optimum: Optimum) -> float:
        terms = enumerate(hyperparameters.lam)
        return optimum.compute_loss() + sum(lam * optimum.compute_norm(k) for k, lam in terms if lam)

    D = penalty.operator.matrix
    if penalty.is_quadratic:
        rows = D @ face.iterate.coef
        limit = solve_within([(D, rows, rows)])
        relaxed = solve_within([])
    else:
        directions = face.iterate.subgradients[term_index]
        directions[np.abs(directions) <= ROW_TOLERANCE] = 0.0  # elimination would amplify rounding errors
        limit = solve_within(build_complementarity_blocks(face, term_index, penalty, masks[term_index]))
        group_norms = penalty.compute_group_norms(D @ limit.coef)
        zero_rows = np.flatnonzero(group_norms <= MIN_ROW_CHANGE * group_norms.max())
        relaxed = solve_within([(D[zero_rows], 0.0, 0.0)])
    has_moved = np.abs(D @ (relaxed.coef - limit.coef)).max() > MIN_ROW_CHANGE * np.abs(D @ limit.coef).max()
    decrease = compute_objective(limit) - compute_objective(relaxed)
    return bool(has_moved and decrease > MIN_OBJECTIVE_DECREASE * abs(compute_objective(limit)))
