"""The duals of a signal's shape constraints that minimize the multiplier of an L1 term of radius 0.

At the solution, with the gradient g and the active constraints A, the minimum multiplier is that of

    minimize over d  g'd    subject to  ||D d||_1 <= 1  and  A d <= 0,

a linear program on the cone of feasible directions.
"""

import numpy as np
import scipy.sparse as sp

from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.solvers.interior_point import mehrotra
from l1forms.solvers.interior_point.kkt import Hessian
from l1forms.solvers.interior_point.riccati import build_riccati_solver
from l1forms.solvers.interior_point.solver import match_signal_differences
from l1forms.utils.typing import Array

CURVATURE = 1e-14  # keeps d bounded along the null space of D, relative to g'd / ||d||²


def compute_min_duals(problem: Problem, iterate: Iterate, gradient: Array) -> list[Array] | None:
    """Return the duals of the only term and the constraints, or None unless all rows are differences."""
    D, A = (operator.matrix for operator in problem.operators)
    rows = np.flatnonzero(iterate.active_masks[1])
    sides = iterate.subgradients[1][rows]
    if not sides.all():
        return None
    selection = sp.diags_array(sides) @ sp.eye_array(A.shape[0], format="csr")[rows]
    stacked_rows = sp.vstack([D, selection @ A], "csr").sorted_indices()
    differences = match_signal_differences(problem, stacked_rows)
    if differences is None:
        return None
    p = len(gradient)
    scale = np.sqrt(np.mean(gradient**2))
    if not scale:  # the signal is on the face already
        return [np.zeros(D.shape[0]), np.zeros(A.shape[0])]
    H = Hessian(sp.eye_array(p, format="csr"), scale=CURVATURE)
    radius = np.mean(
        abs(D).sum(axis=1) / float(p) ** (differences.orders[: D.shape[0]] - 1)
    )  # so that |d| is near 1
    program = mehrotra.L1Program(
        H,
        -gradient / scale,
        p,
        stacked_rows,
        [D.shape[0]],
        Hyperparameters((None,), (radius,)),
        np.zeros(len(rows)),
        len(rows),
        differences=differences,
    )
    solution = mehrotra.solve_program(program, build_riccati_solver(H, differences))
    term_duals, constraint_duals = np.split(scale * solution.duals, [D.shape[0]])
    return [term_duals, constraint_duals @ selection]
