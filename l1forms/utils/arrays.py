"""Small operations on dense and sparse arrays."""

import numpy as np
import scipy.sparse as sp

from l1forms.utils.typing import Array, Matrix

EPS = float(np.finfo(float).eps)
CACHE_LINE_BYTES = 64


def make_readonly(array: Array) -> Array:
    """Clear the writeable flag of `array` in place, and return it."""
    array.setflags(write=False)
    return array


def compute_max(values: Array) -> float:
    """Return the largest entry, NaN if there is one, or 0 if `values` is empty.

    On a short array, `argmax` takes a fifth of the time of `max`.
    """
    return values.item(values.argmax()) if values.size else 0.0


def drop_repeats(values: Array) -> Array:
    """Return the first entry of a broadcast scalar as a vector of length 1, or any other vector unchanged.

    A reduction or an elementwise operation then reads one entry.
    """
    return values if values.strides[0] else values[:1]


def make_filled(shape: int | tuple[int, ...], value: float) -> Array:
    """Return `np.full(shape, float(value))`, in a third of its time for a short array."""
    array = np.empty(shape)
    array.fill(value)
    return array


def make_aligned(size: int) -> Array:
    """Return an empty vector that starts a cache line. A vector load that spans two lines is slower."""
    buffer = np.empty(size + CACHE_LINE_BYTES // 8)
    start = -buffer.ctypes.data % CACHE_LINE_BYTES // 8
    return buffer[start : start + size]


def to_dense(array: Matrix) -> Array:
    """Convert a sparse `array` to an ndarray. Return any other input unchanged."""
    return array.toarray() if sp.issparse(array) else array
