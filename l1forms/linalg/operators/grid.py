"""The graph of a rectangular grid, whose products are differences of array slices."""

from functools import cache, cached_property, partial
from math import prod

import numpy as np

from l1forms.linalg.basis import RunBasis
from l1forms.linalg.operator import NullSpace, Operator
from l1forms.linalg.operators.graph import GraphOperator
from l1forms.utils.typing import Array


class GridOperator(GraphOperator):
    """The weighted differences of adjacent cells along each axis in turn. The cells are in row-major order.

    `grid_shape` has at least two sides, each of length 2 or more.
    """

    def __init__(self, grid_shape: tuple[int, ...], weights: Array | float = 1.0) -> None:
        p = prod(grid_shape)
        self.grid_shape = grid_shape
        self.shape = (sum(p - p // side for side in grid_shape), p)
        self.weights = weights
        axes = range(len(grid_shape))
        self._tail_slices = [(*[slice(None)] * axis, slice(None, -1)) for axis in axes]
        self._head_slices = [(*[slice(None)] * axis, slice(1, None)) for axis in axes]

    @cached_property
    def tails(self) -> Array:  # type: ignore[override]
        nodes = np.arange(self.shape[1]).reshape(self.grid_shape)
        return np.concatenate([nodes[index] for index in self._tail_slices], axis=None)

    @cached_property
    def heads(self) -> Array:  # type: ignore[override]
        nodes = np.arange(self.shape[1]).reshape(self.grid_shape)
        return np.concatenate([nodes[index] for index in self._head_slices], axis=None)

    def split_by_axis(self, v: Array) -> list[Array]:
        """Return views of a vector over the rows: for each axis, a grid that is one cell shorter along it."""
        views = []
        start = 0
        for axis, side in enumerate(self.grid_shape):
            stop = start + self.shape[1] // side * (side - 1)
            shape = (*self.grid_shape[:axis], side - 1, *self.grid_shape[axis + 1 :])
            views.append(v[start:stop].reshape(shape))
            start = stop
        return views

    def scale_rows(self, weights: Array) -> Operator:
        return GridOperator(self.grid_shape, self.weights * weights)

    def matvec(self, b: Array) -> Array:
        return self._apply_weights(self._combine_cells(b, np.subtract))

    def abs_matvec(self, b: Array) -> Array:
        if b.strides == (0,):  # a broadcast scalar
            return np.broadcast_to(2 * b[0] * self.weights, self.shape[0])
        return self._apply_weights(self._combine_cells(b, np.add))

    def rmatvec(self, u: Array) -> Array:
        return self._accumulate_edges(self._apply_weights(u), np.subtract)

    def abs_rmatvec(self, u: Array) -> Array:
        return self._accumulate_edges(self._apply_weights(u), np.add)

    def _combine_cells(self, b: Array, combine: np.ufunc) -> Array:
        """Return combine(b[heads], b[tails])."""
        cells = b.reshape(self.grid_shape)
        result = np.empty(self.shape[0])
        for edges, heads, tails in zip(self.split_by_axis(result), self._head_slices, self._tail_slices):
            combine(cells[heads], cells[tails], out=edges)
        return result

    def _accumulate_edges(self, u: Array, combine: np.ufunc) -> Array:
        """Return, for each cell, combine(the sum of `u` where it is the head, that where it is the tail)."""
        cells = np.zeros(self.grid_shape)
        for edges, heads, tails in zip(self.split_by_axis(u), self._head_slices, self._tail_slices):
            cells[heads] += edges
            combine(cells[tails], edges, out=cells[tails])
        return cells.ravel()

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        """The whole grid is connected, so its null space needs no search."""
        if not active_mask.all():
            return super().compute_null_space(active_mask)
        get_null_space = cache(partial(super().compute_null_space, active_mask))
        return NullSpace(
            RunBasis(np.zeros(1, int), self.shape[1]),
            has_independent_rows=False,
            solve_duals=lambda g: get_null_space().solve_duals(g),
            solve_particular=lambda v: get_null_space().solve_particular(v),
        )
