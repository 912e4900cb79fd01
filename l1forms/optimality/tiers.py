"""The least norm of D b over a set of minimizers, for row weights that no single solve resolves."""

from dataclasses import replace

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.optimality.auxiliary import solve_auxiliary_problem
from l1forms.optimality.face import Face
from l1forms.optimality.solution_set import (
    ConstraintBlock,
    compute_affine_basis,
    find_strongly_active_rows,
    restrict_to_minimizers,
)
from l1forms.problem.constraints import stack_constraints
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import L1Penalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.utils.typing import Array, Matrix

# The range of the row weights that one auxiliary problem resolves, and of those whose values it settles.
NORM_WINDOW_RATIO = 1e7
SQUARE_WINDOW_RATIO = 1e6
TIER_RATIO = 10
MIN_ROW_VARIATION = 1e-11  # relative, of a row that is not constant over the minimizers
ZERO_ROW_TOLERANCE = 1e-12  # relative to the coefficient scale


def minimize_in_tiers(face: Face, D: Matrix, is_squared: bool) -> Face:
    """Minimize ||D b||² or ||D b||_1 over the face's minimizers, for row weights over many powers of ten.

    Each round minimizes over a window of the heaviest rows that can still vary. The lighter rows, which it
    omits, cannot move the window's top tier, so that tier is fixed. In an L1 norm only its zeros are, because
    lighter rows break the ties among its other values.
    """
    row_sums = abs(D).sum(axis=1)
    window_ratio = SQUARE_WINDOW_RATIO if is_squared else NORM_WINDOW_RATIO
    quadratic = face.problem.quadratic
    remaining = np.arange(D.shape[0])
    selected = face
    fixed_blocks: list[ConstraintBlock] = []
    while True:
        restricted, hyperparameters = restrict_to_minimizers(face, quadratic, stack_constraints(fixed_blocks))
        variations = _measure_variations(restricted, D[remaining])
        remaining = remaining[variations > MIN_ROW_VARIATION * row_sums[remaining]]
        if not len(remaining):
            return selected
        coef = selected.iterate.coef
        sizes = row_sums[remaining]
        row_tolerances = ZERO_ROW_TOLERANCE * abs(D[remaining]) @ quadratic.compute_coefficient_scale(coef)
        # The zeros of an L1 norm add nothing to its gradient, however heavy they are.
        top_size = sizes[is_squared | (np.abs(D[remaining] @ coef) > row_tolerances)].max(initial=sizes.min())
        window = remaining[sizes * window_ratio >= top_size]
        selected = minimize_rows(restricted, hyperparameters, D[window], coef, is_squared, top_size)
        if len(window) == len(remaining):
            return selected
        is_settled = row_sums[window] * TIER_RATIO >= top_size
        if not is_squared:
            is_settled &= find_strongly_active_rows(selected)[0]
        if is_settled.any():
            window = window[is_settled]
            A = sp.diags_array(1 / row_sums[window]) @ D[window]
            values = A @ selected.iterate.coef if is_squared else 0.0
            fixed_blocks.append((A, values, values))
        else:  # the top tier has no zeros, so keep all that the window determines
            face = selected
            fixed_blocks = []
        remaining = np.setdiff1d(remaining, window)


def minimize_rows(
    restricted: Problem,
    hyperparameters: Hyperparameters,
    D: Matrix,
    start: Array,
    is_squared: bool,
    top_size: float = np.inf,
) -> Face:
    """Return a face that minimizes ||D b||² or ||D b||_1 over a problem from `restrict_to_minimizers`."""
    if is_squared:
        # A zero row adds a constant to the loss, which keeps the tolerances positive where D b reaches 0.
        response = np.append(np.zeros(D.shape[0]), np.linalg.norm(D @ start))
        padded = sp.vstack([D, sp.csr_array((1, D.shape[1]))], "csr")
        problem = replace(restricted, quadratic=QuadraticModel(padded, response))
    else:
        penalty = L1Penalty(detect_operator(to_canonical_csr(D)))
        problem = replace(restricted, penalties=(penalty,))
        # This lam gives the norm's gradient the size of the loss's.
        row_scales = penalty.operator.abs_matvec(problem.quadratic.reference_scale)
        row_scales = row_scales[abs(D).sum(axis=1) <= top_size]
        lam = problem.quadratic.y_norm**2 / row_scales.max() if row_scales.any() else 1.0
        hyperparameters = Hyperparameters((lam,), (None,))
    return solve_auxiliary_problem(problem, hyperparameters, Candidate(start, [0.0] * len(problem.penalties)))


def _measure_variations(problem: Problem, D: Matrix) -> Array:
    """Return the size of each row of D on the null space of the problem's equality constraints."""
    N = sp.csr_array(compute_affine_basis(problem).matrix)
    scaling = sp.diags_array(1 / abs(N).max(axis=0).toarray()) if N.shape[1] else sp.eye_array(0)
    return np.sqrt((D @ N @ scaling).power(2).sum(axis=1))
