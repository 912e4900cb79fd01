"""The Newton system of a signal whose rows are `NestedDifferences`, by a Riccati recursion.

The state at point i is (s_0, ..., s_{m-1}), and s_m is the control:

    s_j[i + 1] = s_j[i] + h_{j+1}[i] s_{j+1}[i].

A backward pass minimizes over each control. The Hessian in the state is stored as U' diag(d) U, with U unit
upper triangular, so that weights of any magnitude are added without cancellation. Rounding errors grow
linearly with the length p of the signal, where those of the assembled system grow as p^m or faster.

References: Bierman (1977), Factorization Methods for Discrete Sequential Estimation; Gentleman (1973), "Least
squares computations by Givens transformations without square roots", IMA Journal of Applied Mathematics
12(3).
"""

from functools import partial

import numpy as np

from l1forms.linalg.nested_differences import NestedDifferences
from l1forms.solvers.interior_point.kkt import (
    AUGMENTED_REGULARIZATION,
    AUGMENTED_SHIFT,
    Hessian,
    KKTSolver,
)
from l1forms.utils.jit import jit_exact
from l1forms.utils.typing import Array


def build_riccati_solver(H: Hessian, differences: NestedDifferences) -> KKTSolver:
    """Solve for a diagonal H."""
    diagonal = H.scale * H.base.diagonal() + AUGMENTED_SHIFT * H.compute_diagonal_scales()
    return KKTSolver(partial(RiccatiFactorization, diagonal, differences), AUGMENTED_REGULARIZATION)


class RiccatiFactorization:
    """A `KKTSolve` for one `dual_diagonal`."""

    def __init__(self, diagonal: Array, differences: NestedDifferences, dual_diagonal: Array) -> None:
        self._differences = differences
        self._row_weights = 1 / dual_diagonal
        state_weights = differences.scatter_rows(differences.weights * self._row_weights)
        state_weights[0] += diagonal
        state_weights[-1, -len(differences.spacings) :] = 1.0  # these controls affect no coefficient
        self._factors = _compute_gains(differences.spacings, state_weights)

    def __call__(self, r: Array, g: Array) -> tuple[Array, Array]:
        return self.solve_with_rows(r, g)[:2]

    def solve_with_rows(self, r: Array, g: Array) -> tuple[Array, Array, Array]:
        """Return x, u and D x. The last has more digits than the differences of x."""
        differences = self._differences
        states = differences.scatter_rows(-self._row_weights * g)
        states[0] += r
        _solve_states(differences.spacings, *self._factors, states)
        rows = differences.gather_rows(states)
        return states[0], self._row_weights * (rows + g), rows


@jit_exact
def _compute_gains(spacings: Array, weights: Array) -> tuple[Array, Array, Array]:
    """Return each point's feedback gains and inverse control curvature, and the first point's U and d."""
    m, p = spacings.shape
    gains = np.zeros((p, m + 1))
    U = np.eye(m)
    d = np.zeros(m)
    row = np.zeros(m)
    for i in range(p - 1, -1, -1):
        curvature = weights[m, i]
        for j in range(m - 1, -1, -1):
            control_entry = U[j, m - 1] * spacings[m - 1, i]
            for k in range(m - 1, j, -1):
                U[j, k] += U[j, k - 1] * spacings[k - 1, i]
            total = curvature + d[j] * control_entry**2
            cosine = curvature / total
            sine = d[j] * control_entry / total
            for k in range(j, m):
                entry = U[j, k]
                U[j, k] = entry - control_entry * gains[i, k]
                gains[i, k] = cosine * gains[i, k] + sine * entry
            d[j] *= cosine
            curvature = total
        gains[i, m] = 1 / curvature
        for order in range(m):
            weight = weights[order, i]
            for k in range(m):
                row[k] = k == order
            for j in range(order, m):
                total = d[j] + weight * row[j] ** 2
                if weight == 0 or total == 0:
                    continue
                cosine = d[j] / total
                sine = weight * row[j] / total
                for k in range(j + 1, m):
                    entry = row[k]
                    row[k] = entry - row[j] * U[j, k]
                    U[j, k] = cosine * U[j, k] + sine * entry
                weight *= cosine
                d[j] = total
    return gains, U, d


@jit_exact
def _solve_states(spacings: Array, gains: Array, U: Array, d: Array, states: Array) -> None:
    """Replace the linear terms in `states` by the minimizer."""
    m, p = spacings.shape
    x = np.zeros(m + 1)  # the linear term of the state in the backward pass, and then the state
    for i in range(p - 1, -1, -1):
        control_term = states[m, i] + spacings[m - 1, i] * x[m - 1]
        for j in range(m - 1, 0, -1):
            x[j] += spacings[j - 1, i] * x[j - 1] + states[j, i] - gains[i, j] * control_term
        x[0] += states[0, i] - gains[i, 0] * control_term
        states[m, i] = control_term * gains[i, m]
    for j in range(m):
        for k in range(j):
            x[j] -= U[k, j] * x[k]
    for j in range(m - 1, -1, -1):
        x[j] /= d[j]
        for k in range(j + 1, m):
            x[j] -= U[j, k] * x[k]
    for i in range(p):
        control = states[m, i]
        for j in range(m):
            control -= gains[i, j] * x[j]
        x[m] = states[m, i] = control
        for j in range(m):
            states[j, i] = x[j]
            x[j] += spacings[j, i] * x[j + 1]
