"""Compiled projections onto a face of a signal, in time linear in the size of D.

For each of the two rows g of `G`, both solve  W b + D'u = g  with  (D b)_i = 0 on the active rows and
u_i = 0 on the others. The active rows must be linearly independent.
"""

from typing import NamedTuple

import numpy as np

from l1forms.utils.arrays import EPS
from l1forms.utils.jit import jit_exact
from l1forms.utils.typing import Array


class Band(NamedTuple):
    """A D for which D W⁻¹D' is banded. The lengths of the tuples are compile-time constants."""

    columns: Array  # of the entries of each row
    entries: Array
    gram: Array  # gram[i, d] is (D W⁻¹D')[i, i - d]
    inverse_weights: Array
    entry_indices: tuple[int, ...]
    band_indices: tuple[int, ...]


@jit_exact
def solve_on_forest(
    tails: Array, heads: Array, edge_weights: Array, weights: Array, active_mask: Array, G: Array
) -> tuple[Array, Array, Array]:
    """Return b, u and the root of each node's tree, by eliminating leaves. Node p is the ground node."""
    p = len(weights)
    degrees = np.zeros(p + 1, np.int64)
    edges = np.zeros(p + 1, np.int64)  # the XOR of a node's remaining edges, which at a leaf is its only edge
    for edge in range(len(tails)):
        if active_mask[edge]:
            for node in (tails[edge], heads[edge]):
                degrees[node] += 1
                edges[node] ^= edge
    roots = np.arange(p + 1)
    parents = np.arange(p + 1)
    order = np.empty(p, np.int64)
    leaf_count = 0
    subtree_weights = np.append(weights, 0.0)
    for start in range(p):
        node = start
        while node < p and degrees[node] == 1:
            edge = edges[node]
            parent = tails[edge] + heads[edge] - node
            degrees[node] = 0
            degrees[parent] -= 1
            edges[parent] ^= edge
            parents[node] = parent
            subtree_weights[parent] += subtree_weights[node]
            order[leaf_count] = node
            leaf_count += 1
            node = parent
    leaves = order[:leaf_count]
    for node in leaves[::-1]:
        roots[node] = roots[parents[node]]
    B = np.empty((len(G), p))
    U = np.zeros((len(G), len(tails)))
    for k in range(len(G)):
        sums = np.append(G[k], 0.0)
        for node in leaves:
            sums[parents[node]] += sums[node]
        for node in range(p):
            root = roots[node]
            B[k, node] = sums[root] / subtree_weights[root] if root < p else 0.0
        for node in leaves:
            edge = edges[node]
            flow = (sums[node] - subtree_weights[node] * B[k, node]) / edge_weights[edge]
            U[k, edge] = flow if heads[edge] == node else -flow
    return B, U, roots


@jit_exact
def solve_on_band(band: Band, active_mask: Array, G: Array, max_steps: int) -> tuple[Array, Array]:
    """Return b and u, by iterative refinement on the normal equations of u."""
    row_count = len(active_mask)
    width = len(band.entry_indices)
    padding = len(band.band_indices) - 1  # zero rows at both ends of L and `changes`
    L = np.zeros((row_count + 2 * padding, padding + 1))  # of L diag(1 / L[:, 0]) L', with a unit diagonal
    scaled = np.zeros(padding + 1)
    for i in range(row_count):
        if active_mask[i]:
            row = np.uintp(i + padding)
            pivot = band.gram[i, 0]
            for d in range(padding, 0, -1):
                earlier_row = np.uintp(i + padding - d)
                scaled[d] = band.gram[i, d]
                for e in range(d + 1, padding + 1):
                    scaled[d] -= scaled[e] * L[earlier_row, e - d]
                L[row, d] = scaled[d] * L[earlier_row, 0]
                pivot -= L[row, d] * scaled[d]
            L[row, 0] = 1 / pivot
    B = np.empty(G.shape)
    for k in range(2):
        for j in range(G.shape[1]):
            B[k, j] = G[k, j] * band.inverse_weights[j]
    U = np.zeros((2, row_count))
    changes = np.zeros((len(L), 2))
    sizes = np.zeros((max_steps, 2))  # of the corrections
    for step in range(max_steps):  # the right-hand sides alternate, so that their recurrences overlap
        for i in range(row_count):
            row = np.uintp(i + padding)
            for k in range(2):
                value = 0.0
                for j in range(width):
                    value += band.entries[i, j] * B[k, band.columns[i, j]]
                for d in range(padding, 0, -1):
                    value -= L[row, d] * changes[np.uintp(i + padding - d), k]
                changes[row, k] = value
        for i in range(row_count - 1, -1, -1):
            row = np.uintp(i + padding)
            for k in range(2):
                value = changes[row, k] * L[row, 0]
                for d in range(padding, 0, -1):
                    value -= L[np.uintp(i + padding + d), d] * changes[np.uintp(i + padding + d), k]
                changes[row, k] = value
                U[k, np.uintp(i)] += value
                sizes[step, k] = max(sizes[step, k], abs(value))
                for j in range(width):
                    column = band.columns[np.uintp(i), j]
                    B[k, column] -= value * (band.entries[np.uintp(i), j] * band.inverse_weights[column])
        # The corrections decrease geometrically, so the next one has the size sizes[step]² / sizes[step - 1].
        is_converged = step > 0
        for k in range(2):
            is_converged &= sizes[step, k] ** 2 <= EPS * sizes[0, k] * sizes[step - 1, k]
        if is_converged:
            break
    return B, U


@jit_exact
def find_next_event(
    active_mask: Array,
    signs: Array,
    duals: Array,
    row_values: Array,
    row_errors: Array,
    dual_error: float,
    lam: float,
    tie_tolerance: float,
) -> tuple[int, float]:
    """Return the row that first violates its condition below `lam`, and that lam. It is 0 if no row does.

    `duals` and `row_values` hold the values at lam = 0 and the derivatives. Of the rows that are tight at
    `lam` itself, the first is returned.
    """
    event_row = 0
    event_lam = 0.0
    for i in range(len(signs)):
        if active_mask[i]:  # the slack is lam - |u|
            violation = abs(duals[0, i])
            rate = 1 - np.sign(duals[0, i]) * duals[1, i]
            error = dual_error
        else:  # a row without a sign depends on the active rows, or must become active
            sign = signs[i] if signs[i] else np.sign(row_values[1, i])
            violation = -sign * row_values[0, i]
            rate = sign * row_values[1, i]
            error = row_errors[i]
        if violation > error:
            if lam * rate - violation <= tie_tolerance * violation:
                return i, lam
            if violation > event_lam * rate:
                event_row = i
                event_lam = violation / rate
    return event_row, event_lam


@jit_exact
def check_solution(
    D: tuple[Array, Array, Array],
    face: tuple[Array, Array, Array],
    signs: Array,
    lam: float,
    weighted_y: Array,
    weights: Array,
    gradient_allowances: Array,
    row_allowances: Array,
    max_dual: float,
) -> bool:
    """Test the KKT conditions at `lam`. `D` is in CSR format, and `face` has b, u and D b, affine in lam."""
    indptr, indices, data = D
    coefs, duals, row_values = face
    gradient = np.empty(len(weights))
    for j in range(len(weights)):
        gradient[j] = weights[j] * (coefs[0, j] + lam * coefs[1, j]) - weighted_y[j]
    is_optimal = True
    for i in range(len(signs)):
        dual = duals[0, i] + lam * (duals[1, i] + signs[i])
        value = row_values[0, i] + lam * row_values[1, i]
        is_optimal &= (abs(dual) <= max_dual) & (abs(value) - signs[i] * value <= row_allowances[i])
        for entry in range(indptr[i], indptr[i + 1]):
            gradient[indices[entry]] += data[entry] * dual
    for j in range(len(weights)):
        is_optimal &= abs(gradient[j]) <= gradient_allowances[j]
    return is_optimal
