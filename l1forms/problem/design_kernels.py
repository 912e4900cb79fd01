"""The numba loops on a large design matrix.

`indices` and `values` are those of a `RowTable`. The slots before `first` have the entry 1.
"""

import numpy as np

from l1forms.utils.jit import jit_exact, jit_inline, jit_no_alloc, prefetch_entry
from l1forms.utils.typing import Array

TILE_ROW_COUNT = 2048
GOLDEN_RATIO_BITS = 0x9E3779B9  # the first 32 bits of its fractional part, whose multiples have no period
PANEL_ROW_COUNT = 512  # a panel of X, transposed, stays in the first-level cache
PREFETCH_COLUMN_COUNT = 16  # two cache lines

type FourColumns = tuple[np.uintp, np.uintp, np.uintp, np.uintp]


@jit_no_alloc
def multiply_vector(indices: Array, values: Array, b: Array, constant: float, out: Array) -> None:
    """Set `out` to X b + `constant`, one slot of a tile of rows at a time."""
    first = len(indices) - len(values)
    for start in range(0, len(out), TILE_ROW_COUNT):
        rows = range(np.uintp(start), np.uintp(min(start + TILE_ROW_COUNT, len(out))))
        for row in rows:
            out[row] = constant
        for slot in range(0, first - 3, 4):  # four slots share each load and store of `out`
            for row in rows:
                pair = b[indices[slot, row]] + b[indices[slot + 1, row]]
                out[row] += pair + (b[indices[slot + 2, row]] + b[indices[slot + 3, row]])
        for slot in range(first - first % 4, first):
            for row in rows:
                out[row] += b[indices[slot, row]]
        for slot in range(len(values)):
            for row in rows:
                out[row] += values[slot, row] * b[indices[first + slot, row]]


@jit_no_alloc
def add_transposed_product(indices: Array, values: Array, v: Array, out: Array) -> None:
    """Add X'v to `out`."""
    first = len(indices) - len(values)
    for row in range(indices.shape[1]):
        entry = v[row]
        for slot in range(first):
            out[indices[slot, row]] += entry
        for slot in range(len(values)):
            out[indices[first + slot, row]] += values[slot, row] * entry


@jit_no_alloc
def add_pair_products(indices: Array, values: Array, weights: Array, stride: int, out: Array) -> float:
    """Add w x_j x_k to `out[j, k]`, once for each pair of entries in a row and for each value with itself.

    One quasi-random row in every `stride` is read. Return the sum of their weights.
    """
    first = len(indices) - len(values)
    weight_sum = 0.0
    for block in range(indices.shape[1] // stride):
        row = np.uintp(block * stride + ((block * GOLDEN_RATIO_BITS & 0xFFFFFFFF) * stride >> 32))
        weight = weights[row]
        weight_sum += weight
        if first == 1:  # a lone indicator has no pair from which its square would follow
            out[indices[0, row], indices[0, row]] += weight
        for slot in range(first):
            column = indices[slot, row]
            for other in range(slot):
                out[column, indices[other, row]] += weight
        for slot in range(len(values)):
            column = indices[first + slot, row]
            entry = weight * values[slot, row]
            for other in range(first):
                out[column, indices[other, row]] += entry
            for other in range(slot + 1):
                out[column, indices[first + other, row]] += entry * values[other, row]
    return weight_sum


@jit_no_alloc
def fill_slots(indptr: Array, rows: Array, data: Array, counts: Array, indices: Array, values: Array) -> None:
    """Copy a CSC matrix to `indices` and to `values`, which has every slot or none.

    `counts` has the number of filled slots in each row.
    """
    for column in range(len(indptr) - 1):
        for position in range(indptr[column], indptr[column + 1]):
            row = rows[position]
            indices[counts[row], row] = column
            if len(values):
                values[counts[row], row] = data[position]
            counts[row] += 1


@jit_no_alloc
def replace_indices(indices: Array, new_indices: Array, out: Array) -> None:
    """Set `out` to `new_indices[indices]`, without NumPy's conversion of `indices` to 64 bits."""
    for slot in range(indices.shape[0]):
        for row in range(indices.shape[1]):
            out[slot, row] = new_indices[indices[slot, row]]


@jit_no_alloc
def scale_chunk(columns: Array, selection: Array, start: int, scales: Array, out: Array) -> None:
    """Set row j of `out` to `scales` times the entries of `columns[selection[j]]` from `start` on."""
    for j in range(len(selection)):
        column = selection[j]
        for row in range(np.uintp(len(scales))):
            out[j, row] = scales[row] * columns[column, np.uintp(start) + row]


@jit_inline
def _add_entry(sums: tuple[float, float, float], w: float, v: float, x: float) -> tuple[float, float, float]:
    """Square x first, so that a huge entry shows as NaN even if its weight is 0."""
    return sums[0] + w * x, sums[1] + v * x, sums[2] + w * (x * x)


@jit_inline
def _select_four_columns(first: int, stride: int, column_count: int) -> FourColumns:
    """Return four indices that are `stride` apart. The last column replaces those beyond it."""
    last = column_count - 1
    return (
        np.uintp(first),
        np.uintp(min(first + stride, last)),
        np.uintp(min(first + 2 * stride, last)),
        np.uintp(min(first + 3 * stride, last)),
    )


@jit_inline
def _add_moments(
    columns: Array, first: int, stride: int, start: int, stop: int, moment_weights: Array, moments: Array
) -> None:
    """Add sum w x, sum v x and sum w x² over a range of entries, for the rows w and v of `moment_weights`.

    Up to four columns x, from `first` on and `stride` apart, share each load of w and v.
    """
    indices = _select_four_columns(first, stride, len(columns))
    sums0 = sums1 = sums2 = sums3 = (0.0, 0.0, 0.0)
    for row in range(np.uintp(start), np.uintp(stop)):
        w = moment_weights[0, row]
        v = moment_weights[1, row]
        sums0 = _add_entry(sums0, w, v, columns[indices[0], row])
        sums1 = _add_entry(sums1, w, v, columns[indices[1], row])
        sums2 = _add_entry(sums2, w, v, columns[indices[2], row])
        sums3 = _add_entry(sums3, w, v, columns[indices[3], row])
    for stream, sums in enumerate((sums0, sums1, sums2, sums3)):
        if first + stream * stride < len(columns):
            for kind in range(3):
                moments[kind, first + stream * stride] += sums[kind]


@jit_no_alloc
def add_dense_moments(columns: Array, moment_weights: Array, moments: Array) -> None:
    """Add the moments of each row of `columns`, as in `_add_moments`.

    Four distant rows are read at once, which uses more of the memory's bandwidth.
    """
    stride = (len(columns) + 3) // 4
    for first in range(stride):
        _add_moments(columns, first, stride, 0, columns.shape[1], moment_weights, moments)


@jit_no_alloc
def sample_with_moments(
    columns: Array,
    selection: Array,
    weights: Array,
    rows: Array,
    mean_scale: float,
    moments: Array,
    out: Array,
) -> None:
    """Set `out` to the entries `rows` of `columns[selection]`, minus `mean_scale` * sum w x.

    `moments` receives the rows sum w x and sum w x².
    """
    for j in range(len(selection)):
        column = selection[j]
        total = square_total = 0.0
        for row in range(np.uintp(len(weights))):
            weighted = weights[row] * columns[column, row]
            total += weighted
            square_total += weighted * columns[column, row]
        moments[0, j] = total
        moments[1, j] = square_total
        for position in range(len(rows)):
            out[j, position] = columns[column, np.uintp(rows[position])] - mean_scale * total


@jit_no_alloc
def scale_dense_rows(columns: Array, selection: Array, scales: Array, moments: Array, out: Array) -> None:
    """Set `out` to `columns[selection]` * `scales`, and `moments` to sum w x and sum w x² (w = `scales`²)."""
    for j in range(len(selection)):
        column = selection[j]
        total = square_total = 0.0
        for row in range(np.uintp(len(scales))):
            entry = out[j, row] = scales[row] * columns[column, row]
            total += scales[row] * entry
            square_total += entry * entry
        moments[0, j] = total
        moments[1, j] = square_total


@jit_no_alloc
def copy_sparse_columns(
    starts: Array, rows: Array, data: Array, out_indptr: Array, out_rows: Array, out_data: Array
) -> None:
    """Copy the columns of a CSC matrix that begin at `starts` to one with the unsigned `out_indptr`."""
    for column in range(len(starts)):
        position = np.uintp(starts[column])
        for out_position in range(out_indptr[column], out_indptr[column + 1]):
            out_rows[out_position] = rows[position]
            out_data[out_position] = data[position]
            position += np.uintp(1)


@jit_no_alloc
def scale_sparse_rows(
    indptr: Array, rows: Array, data: Array, scales: Array, moments: Array, out: Array
) -> None:
    """Like `scale_dense_rows`, for the `data` of a CSC matrix with unsigned indices."""
    for column in range(len(indptr) - 1):
        total = square_total = 0.0
        for position in range(indptr[column], indptr[column + 1]):
            scale = scales[rows[position]]
            entry = out[position] = scale * data[position]
            total += scale * entry
            square_total += entry * entry
        moments[0, column] = total
        moments[1, column] = square_total


@jit_no_alloc
def copy_with_moments(source: Array, columns: Array, moment_weights: Array, moments: Array) -> None:
    """Copy `source` to `columns`, and add the moments of each row, as in `_add_moments`."""
    p, n = columns.shape
    for first in range(0, p, 4):
        for start in range(0, n, TILE_ROW_COUNT):
            stop = min(start + TILE_ROW_COUNT, n)
            for column in range(first, min(first + 4, p)):
                for row in range(np.uintp(start), np.uintp(stop)):
                    columns[column, row] = source[column, row]
            _add_moments(columns, first, 1, start, stop, moment_weights, moments)


@jit_no_alloc
def transpose_with_moments(source: Array, columns: Array, moment_weights: Array, moments: Array) -> None:
    """Like `copy_with_moments`, for a `source` that is the transpose of `columns`.

    The processor cannot predict hundreds of streams, so the loop prefetches the next columns of both arrays.
    """
    n, p = source.shape
    for start in range(0, n, PANEL_ROW_COUNT):
        stop = min(start + PANEL_ROW_COUNT, n)
        for first in range(0, p, 4):
            indices = _select_four_columns(first, 1, p)
            for row in range(start, stop):
                prefetch_entry(source, row * p + first + PREFETCH_COLUMN_COUNT)
                prefetch_entry(columns, (first + 4 + (row & 3)) * n + row)
                for column in indices:
                    columns[column, np.uintp(row)] = source[np.uintp(row), column]
            _add_moments(columns, first, 1, start, stop, moment_weights, moments)


@jit_exact
def scan_sparse_columns(
    indptr: Array, rows: Array, data: Array, moment_weights: Array, moments: Array
) -> bool:
    """Set `moments` as in `_add_moments`, for a CSC matrix and with w and v in the columns.

    Return whether the row indices of each column increase strictly. If not, `moments` may count duplicates.
    """
    is_canonical = True
    for column in range(len(indptr) - 1):
        total = correlation = square_total = 0.0
        previous_row = -1
        for position in range(np.uintp(indptr[column]), np.uintp(indptr[column + 1])):
            is_canonical &= rows[position] > previous_row
            previous_row = rows[position]
            row = np.uintp(rows[position])
            entry = data[position]
            total += moment_weights[row, 0] * entry
            correlation += moment_weights[row, 1] * entry
            square_total += moment_weights[row, 0] * (entry * entry)
        moments[0, column] = total
        moments[1, column] = correlation
        moments[2, column] = square_total
    return is_canonical
