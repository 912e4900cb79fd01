"""The picture of a penalty matrix: its entries with their labels, or its graph."""

from collections.abc import Sequence
from math import ceil
from typing import Literal

import numpy as np

from l1forms.errors import InputError
from l1forms.modeling.builders.base import Builder
from l1forms.modeling.builders.graphs import GraphBuilder
from l1forms.plot.graphs import NodePositions, draw_graph
from l1forms.plot.style import Axes, Figure, add_color_bar, create_subplots, finish_figure, prepare_axes
from l1forms.plot.ticks import FONT_SIZE, label_ticks
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array, Matrix

MAX_DRAWN_SIDE = 200  # a longer side is reduced to bins, so that every non-zero entry covers a pixel
MAX_ANNOTATED_SIDE = 16  # up to here, each non-zero entry is written in its cell
MAX_ROW_LABEL_LENGTH = 36
DARK_CELL_FRACTION = 0.6  # of the largest magnitude, above which a cell's text is white


@show_progress("Plotting", None)
def plot_matrix(
    D: Builder, kind: Literal["matrix", "graph"] | None, positions: NodePositions | None, ax: Axes | None
) -> Figure:
    """Draw the picture of `Builder.plot`."""
    row_count, column_count = D.shape  # raises if D takes its size from the data
    columns = D.resolve_columns()
    assert columns is not None
    is_graph = all(isinstance(leaf, GraphBuilder) for leaf in D.leaf_builders)
    if kind not in (None, "matrix", "graph"):
        raise InputError(f'kind is {kind!r:.60}. Pass "matrix", "graph" or None.')
    if kind == "matrix" and positions is not None:
        raise InputError('positions applies to a graph, but kind is "matrix". Omit one of the two.')
    if kind == "graph" or positions is not None or (kind is None and is_graph):
        if is_graph:
            for leaf in D.leaf_builders:
                columns = leaf.update_columns(columns)
        edges = columns.graph_edges if is_graph else find_edges([D.matrix])
        assert edges is not None
        nodes = _find_labeled_nodes(D, edges, positions) if is_graph else None
        return finish_figure(draw_graph(ax, columns, edges, positions, nodes=nodes), is_new=ax is None)

    is_new = ax is None
    if ax is None:
        size = np.clip([3.5 + 0.4 * column_count, 2 + 0.3 * row_count], [5, 3], [10, 8])
        ax = create_subplots(1, 1, (size[0], size[1]))
    ax = prepare_axes(ax)
    ax.spines[:].set_visible(True)
    ax.set_title(f"{D.kind}: {row_count:,} rows, {column_count:,} columns", fontsize="medium")
    if row_count:
        _draw_entries(ax, D.matrix)
    ax.set(xlim=(-0.5, column_count - 0.5), ylim=(max(row_count, 1) - 0.5, -0.5))
    label_ticks(ax, "x", column_count, columns.get_name)
    label_ticks(ax, "y", row_count, D.labels.__getitem__, MAX_ROW_LABEL_LENGTH)
    return finish_figure(ax, is_new=is_new)


def _find_labeled_nodes(D: Builder, edges: Array, positions: NodePositions | None) -> Array | None:
    """Return the endpoints of `edges` if they are the only nodes that the graph `D` declares, or else None.

    Integer endpoints may be labels, such as postal codes, so the integers between them are not nodes.
    """
    if not all(isinstance(leaf, GraphBuilder) and leaf.has_only_endpoints for leaf in D.leaf_builders):
        return None
    has_all_positions = np.asarray(positions, object).shape == (D.shape[1], 2)
    return None if has_all_positions or not len(edges) else np.unique(edges)


def find_edges(matrices: Sequence[Matrix]) -> Array:
    """Return the two columns of each row of these CSR arrays that has two entries."""
    edges = [D[np.flatnonzero(np.diff(D.indptr) == 2)].indices.reshape(-1, 2) for D in matrices]
    if not any(map(len, edges)):
        raise InputError("No row of D joins two coefficients, so there is no graph. Omit kind and positions.")
    return np.vstack(edges)


def _draw_entries(ax: Axes, matrix: Matrix) -> None:
    """Draw the entries as an image. A bin of several entries shows the one of largest magnitude."""
    entries = matrix.tocoo()
    row_step, column_step = (ceil(side / MAX_DRAWN_SIDE) for side in matrix.shape)
    shape = ceil(matrix.shape[0] / row_step), ceil(matrix.shape[1] / column_step)
    bins = entries.row // row_step, entries.col // column_step
    maxima = np.zeros(shape)
    minima = np.zeros(shape)
    np.maximum.at(maxima, bins, entries.data)
    np.minimum.at(minima, bins, entries.data)
    pixels = np.ma.masked_equal(np.where(maxima >= -minima, maxima, minima), 0)
    limit = np.abs(entries.data).max(initial=0) or 1.0
    extent = -0.5, shape[1] * column_step - 0.5, shape[0] * row_step - 0.5, -0.5
    image = ax.imshow(
        pixels, "coolwarm", vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest", extent=extent
    )
    add_color_bar(ax, image, "entry")
    if max(matrix.shape) <= MAX_ANNOTATED_SIDE:
        for row, column, entry in zip(entries.row, entries.col, entries.data):
            color = "white" if abs(entry) > DARK_CELL_FRACTION * limit else "black"
            text = f"{entry:.2g}".replace("-", "−")
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize=FONT_SIZE)
