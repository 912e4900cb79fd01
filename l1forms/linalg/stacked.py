"""The joint null space of the active rows of several operators."""

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import MAX_SPARSE_SPARSE_PRODUCT_FLOPS, Basis, ClusterBasis, SubsetBasis
from l1forms.linalg.nested_differences import compute_spline_null_space, match_nested_differences
from l1forms.linalg.operator import NullSpace, Operator, build_csr, get_entries, scatter_values
from l1forms.linalg.operators.difference import DifferenceOperator, SplineBasis
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.operators.sparse import MAX_DENSE_COLUMNS, SparseOperator
from l1forms.linalg.spline_face import find_min_vanishing_order
from l1forms.linalg.structure_detection import detect_operator, find_edge_rows, to_canonical_csr
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array, Matrix

CANCELLATION_TOLERANCE = 256 * EPS  # relative to the sum of the magnitudes of the terms
# Rows that reduce to graph edges a few at a time would need many stages. After this many stages, the edges
# get their own stage only if they exceed this fraction of the remaining rows.
UNCONDITIONAL_EDGE_STAGES = 3
MIN_EDGE_FRACTION = 0.25


class _Stage(NamedTuple):
    rows: Array  # indices into the stacked trailing rows
    outer_basis: Basis  # the null space of the earlier stages
    null_space: NullSpace  # of `rows`, in the coordinates of `outer_basis`


class StackedOperator:
    """Eliminates the active rows in stages, each on the null space of the earlier ones.

    The leading operator is the most structured one. The rows of the trailing operators often simplify on its
    null space (on the runs of a chain, an L1 term selects runs), so each stage detects their structure again.
    The positive `column_norms` of X determine the pivots of unstructured rows.
    """

    def __init__(
        self,
        p: int,
        operators: Sequence[Operator],
        active_masks: Sequence[Array],
        column_norms: Array | None = None,
    ) -> None:
        self.operators = tuple(operators)
        self.active_masks = active_masks
        self.basis: Basis
        self.has_independent_rows = True
        self._leading_index = -1
        self._leading_null_space: NullSpace | None = None
        self._stages: list[_Stage] = []
        indices = [index for index, mask in enumerate(active_masks) if np.count_nonzero(mask)]
        min_order = find_min_vanishing_order(operators, active_masks)
        indices.sort(key=lambda index: (operators[index].order > min_order, operators[index].precedence))
        if len(indices) > 1 and self._eliminate_on_splines(indices, min_order):
            return
        if indices and not isinstance(operators[indices[0]], SparseOperator):
            self._leading_index = indices.pop(0)
            null_space = operators[self._leading_index].compute_null_space(active_masks[self._leading_index])
            self._leading_null_space = null_space
            self.basis = null_space.basis
            self.has_independent_rows = null_space.has_independent_rows
        else:
            self.basis = SubsetBasis(np.arange(p), p)
        self._trailing_indices = [
            index
            for index in indices
            if not _selects_only_zeros(operators[index], active_masks[index], self.basis)
        ]
        self.has_independent_rows &= self._trailing_indices == indices
        if self._trailing_indices:
            self._trailing_rows = self._stack_rows(self._trailing_indices)
            self._eliminate_trailing_rows(column_norms)

    def _stack_rows(self, indices: Sequence[int]) -> Matrix:
        blocks = [_select_rows(self.operators[k].matrix, self.active_masks[k]) for k in indices]
        return sp.vstack(blocks, "csr") if len(blocks) > 1 else blocks[0]

    def _eliminate_on_splines(self, indices: Sequence[int], min_order: float) -> bool:
        """Let the trend of highest order lead if all other rows are lower differences, or return False."""
        orders = {index: self.operators[index].order for index in sorted(indices)}
        leading_index = max(orders, key=lambda index: (orders[index] <= min_order, orders[index]))
        D = self.operators[leading_index]
        if not isinstance(D, DifferenceOperator):
            return False
        face = D.get_face(self.active_masks[leading_index])
        assert isinstance(face.basis, SplineBasis)
        selection_count = sum(isinstance(self.operators[index], SelectionOperator) for index in indices)
        if D.order == 2 and (selection_count == len(indices) - 1 or not face.is_ill_conditioned):
            return False  # the stages are accurate, and faster
        self._trailing_indices = [index for index in indices if index != leading_index]
        self._trailing_rows = self._stack_rows(self._trailing_indices)
        differences = match_nested_differences(self._trailing_rows, D.spacings)
        if differences is None or (len(face.knots) and differences.orders.max() > D.order):
            return False
        null_space = compute_spline_null_space(differences, face.basis)
        self._leading_index = leading_index
        self._leading_null_space = D.compute_null_space(self.active_masks[leading_index])
        self._stages = [_Stage(np.arange(len(differences.orders)), face.basis, null_space)]
        self.basis = Basis(differences.build_tie_matrix() @ face.basis.compose_with(null_space.basis).matrix)
        self.has_independent_rows = null_space.has_independent_rows
        return True

    def _eliminate_trailing_rows(self, column_norms: Array | None) -> None:
        remaining_mask = np.ones(self._trailing_rows.shape[0], bool)
        while remaining_mask.any():
            rows = np.flatnonzero(remaining_mask)
            reduced = restrict_rows(_select_rows(self._trailing_rows, remaining_mask), self.basis)
            nonzero_mask = np.diff(reduced.indptr) > 0
            edge_mask = find_edge_rows(reduced)
            prefers_edges = (
                len(self._stages) < UNCONDITIONAL_EDGE_STAGES
                or edge_mask.sum() > MIN_EDGE_FRACTION * nonzero_mask.sum()
            )
            stage_mask = edge_mask if edge_mask.any() and prefers_edges else nonzero_mask
            self.has_independent_rows &= bool(nonzero_mask.all())
            if stage_mask.any():
                operator = detect_operator(_select_rows(reduced, stage_mask))
                all_rows = np.ones(stage_mask.sum(), bool)
                if column_norms is not None and isinstance(operator, SparseOperator):
                    null_space = operator.compute_null_space(all_rows, self.basis.abs_rmatvec(column_norms))
                else:
                    null_space = operator.compute_null_space(all_rows)
                self._stages.append(_Stage(rows[stage_mask], self.basis, null_space))
                self.basis = self.basis.compose_with(null_space.basis)
                self.has_independent_rows &= null_space.has_independent_rows
            remaining_mask[rows] = nonzero_mask & ~stage_mask

    def solve_duals(self, g: Array) -> list[Array]:
        """Return a u for each operator, zero outside its active rows, such that the sum of D'u is `g`."""
        duals = [np.zeros(len(mask)) for mask in self.active_masks]
        if self._trailing_indices:
            trailing_duals = np.zeros(self._trailing_rows.shape[0])
            adjoint = self._trailing_rows.T
            for rows, outer_basis, null_space in reversed(self._stages):
                residual = g - adjoint @ trailing_duals
                trailing_duals[rows] = null_space.solve_duals(outer_basis.rmatvec(residual))
            g = g - adjoint @ trailing_duals
            start = 0
            for index in self._trailing_indices:
                mask = self.active_masks[index]
                stop = start + int(np.count_nonzero(mask))
                duals[index] = scatter_values(trailing_duals[start:stop], mask, len(mask))
                start = stop
        if self._leading_null_space is not None:
            duals[self._leading_index] = self._leading_null_space.solve_duals(g)
        return duals

    def solve_particular(self, values: Sequence[Array]) -> Array:
        """Return a b for which the active rows of each D b equal those of the matching entry of `values`."""
        if self._leading_null_space is None:
            b = np.zeros(self.basis.shape[0])
        else:
            b = self._leading_null_space.solve_particular(values[self._leading_index])
        if self._trailing_indices:
            targets = np.concatenate([values[k][self.active_masks[k]] for k in self._trailing_indices])
            for rows, outer_basis, null_space in self._stages:
                residual = targets - self._trailing_rows @ b
                b = b + outer_basis.matvec(null_space.solve_particular(residual[rows]))
        return b


# An entry lives only while a caller holds it. It references its operators, so their ids remain valid.
_stacked_operator_cache = WeakValueDictionary[tuple[tuple[int, bytes], ...], StackedOperator]()


def stack_operators(
    p: int, operators: Sequence[Operator], active_masks: Sequence[Array], column_norms: Array | None = None
) -> StackedOperator:
    """Return the `StackedOperator` of these rows. A sparse QR factorization that is in use is shared."""
    if p <= MAX_DENSE_COLUMNS or not any(isinstance(operator, SparseOperator) for operator in operators):
        return StackedOperator(p, operators, active_masks, column_norms)
    key = tuple((id(operator), mask.tobytes()) for operator, mask in zip(operators, active_masks))
    stacked_operator = _stacked_operator_cache.get(key)
    if stacked_operator is None:
        stacked_operator = StackedOperator(p, operators, [mask.copy() for mask in active_masks], column_norms)
        _stacked_operator_cache[key] = stacked_operator
    return stacked_operator


def _selects_only_zeros(operator: Operator, active_mask: Array, basis: Basis) -> bool:
    """Return whether the active rows select only coefficients that are zero in `basis`, as bounds at 0 do."""
    if not (isinstance(operator, SelectionOperator) and isinstance(basis, SubsetBasis)):
        return False
    return not basis.matvec(np.ones(basis.shape[1]))[operator.columns[active_mask]].any()


def _select_rows(A: Matrix, row_mask: Array) -> Matrix:
    """Return A[row_mask] for a CSR array, in a third of the time of SciPy's indexing on a small matrix."""
    if row_mask.all():
        return A
    entry_counts = np.diff(A.indptr)
    entry_mask = np.repeat(row_mask, entry_counts)
    indptr = np.append(0, entry_counts[row_mask].cumsum())
    shape = (len(indptr) - 1, A.shape[1])
    return sp.csr_array((A.data[entry_mask], A.indices[entry_mask], indptr), shape=shape)


def restrict_rows(A: Matrix, basis: Basis) -> Matrix:
    """Return A N as a CSR array, without the entries that cancel to within `CANCELLATION_TOLERANCE`."""
    row_count = A.shape[0]
    column_count = basis.shape[1]
    if isinstance(basis, ClusterBasis):
        terms, rows, columns = get_entries(A)
        label_count = column_count + 1  # the last label marks the coefficients that are in no cluster
        keys, key_indices = np.unique(rows * label_count + basis.labels[columns], return_inverse=True)
        rows, columns = np.divmod(keys, label_count)
        values = np.bincount(key_indices, terms) * (columns < column_count)
        magnitudes = np.bincount(key_indices, np.abs(terms))
    elif row_count * A.shape[1] * column_count <= MAX_SPARSE_SPARSE_PRODUCT_FLOPS:
        A = A.toarray()
        N = basis.matrix.toarray()
        values, rows, columns = get_entries(A @ N)
        magnitudes = (np.abs(A) @ np.abs(N))[rows, columns]
    else:
        product = A @ basis.matrix
        error_bounds = CANCELLATION_TOLERANCE * (abs(A) @ abs(basis.matrix))
        return to_canonical_csr(product.multiply(abs(product) > error_bounds))
    kept = np.abs(values) > CANCELLATION_TOLERANCE * magnitudes
    return build_csr(values[kept], rows[kept], columns[kept], (row_count, column_count))
