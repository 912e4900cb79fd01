"""Incidence matrices of graphs: the matrices of `graph`, `grid` and `all_pairs`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from math import prod
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.linalg.operators.graph import ChainOperator, GraphOperator
from l1forms.linalg.operators.grid import GridOperator
from l1forms.linalg.structure_detection import to_canonical_csr
from l1forms.modeling.builders.blocks import Block, as_matrix, scale_rows
from l1forms.modeling.builders.edges import read_edges
from l1forms.modeling.builders.nodes import NodeBuilder, Nodes
from l1forms.modeling.data.alignment import is_default_index, validate_alignment
from l1forms.modeling.data.coefficient_map import CoefficientMap, make_named_columns
from l1forms.modeling.data.frames import FACTOR_TYPE_NAMES, get_row_index
from l1forms.modeling.data.positions import Axis, KeyType
from l1forms.utils import limits
from l1forms.utils.hints import suggest_name
from l1forms.utils.typing import Array, Matrix
from l1forms.utils.validation import validate_integer, validate_weights

MAX_INDEX_MAGNITUDE = 2**62  # safely within np.intp


class AllPairsBuilder(NodeBuilder):
    """b[j] - b[i] for every i < j."""

    def __init__(self, on: Any) -> None:
        super().__init__("all_pairs", on)
        if isinstance(self.on, int | tuple):
            _check_all_pairs_size(self.on if isinstance(self.on, int) else len(self.on))

    def build_block(self, columns: CoefficientMap) -> Block:
        nodes = self.resolve_nodes(columns)
        _check_all_pairs_size(len(nodes))
        tails, heads = np.triu_indices(len(nodes), 1)
        graph = GraphOperator(len(nodes), tails, heads, 1.0)
        return nodes.make_block(graph, _make_edge_formatter(nodes.get_key, graph), "constants", 1)

    def update_columns(self, columns: CoefficientMap) -> CoefficientMap:
        return _add_graph_edges(self.resolve_nodes(columns), np.zeros((0, 2), np.intp))


class GridBuilder(NodeBuilder):
    """The differences of adjacent cells along each axis in turn, with the cells in row-major order."""

    def __init__(self, shape: Any, on: Any) -> None:
        super().__init__("grid", on)
        self.grid_shape = None
        if not isinstance(self.on, tuple):
            self.key_type = KeyType.POSITION
        if shape is not None:
            sides = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
            self.grid_shape = tuple(validate_integer("A side of the grid", side, 1) for side in sides)
            if not self.grid_shape:
                raise InputError("shape is empty. Pass the length of each side, as in (64, 64).")
            _check_grid_size(self.grid_shape)
            if isinstance(self.on, int):
                _validate_cell_count(self.grid_shape, self.on)

    def infer_columns(self) -> CoefficientMap | None:
        if self.on is None and self.grid_shape:
            return CoefficientMap(prod(self.grid_shape))
        return super().infer_columns()

    def update_axis(self, axis: Axis) -> Axis:
        if self.grid_shape and len(axis.shape) > 1 and self.grid_shape != axis.shape:
            raise InputError(
                f"The grid has shape {self.grid_shape} but y has shape {axis.shape}. Pass the shape of y."
            )
        return replace(axis, is_image=len(self.grid_shape or axis.shape) > 1)

    def resolve_shape(self, columns: CoefficientMap) -> tuple[int, ...]:
        """Return the argument `shape`, or else the shape of the crossed factor or of the image."""
        factor = columns.get_factor(self.on)
        if factor and factor.parents:
            if self.grid_shape not in (None, factor.shape):
                raise InputError(
                    f"The grid has shape {self.grid_shape} but {factor.name!r:.60} has shape "
                    f"{factor.shape}. Omit the shape."
                )
            return factor.shape
        shape = self.grid_shape or (columns.axis.shape if columns.axis else None)
        if not shape:
            self.resolve_nodes(columns)  # an unknown name in `on` has a more specific message
            raise InputError("The grid has no shape, and y is not an image. Pass one, as in grid((4, 6)).")
        return shape

    def build_block(self, columns: CoefficientMap) -> Block:
        shape = self.resolve_shape(columns)
        _check_grid_size(shape)
        nodes = self.resolve_nodes(columns, needs_order=True)
        _validate_cell_count(shape, len(nodes))
        graph = _build_grid_operator(shape)

        def get_coordinates(cell: int) -> tuple[int, ...]:
            return tuple(map(int, np.unravel_index(cell, shape)))

        format_label = _make_edge_formatter(nodes.get_key if columns.variables else get_coordinates, graph)
        return nodes.make_block(graph, format_label, "constants", 1)


class GraphBuilder(NodeBuilder):
    """The trend filter on a graph of Wang, Sharpnack, Smola and Tibshirani (2016).

    Degree 0 is the incidence matrix B, with the row weight * (b[head] - b[tail]) for each edge (tail, head).
    D_k is B' D_(k-1) for an odd degree k, with a row for each node, and B D_(k-1) for an even one.
    """

    def __init__(self, edges: Any, on: Any, weights: Any, degree: Any = 0) -> None:
        super().__init__("graph", on)
        self.degree = validate_integer("degree", degree, 0)
        self.endpoints, edge_weights, self._adjacency_size = read_edges(edges)
        if edge_weights is not None and weights is not None:
            raise InputError("edges contains weights, and weights= is also set. Pass only one of the two.")
        validate_alignment({"edges": get_row_index(edges), "weights": get_row_index(weights)})
        weights = edge_weights if weights is None else weights
        self.weights = None
        if weights is not None:
            self.weights = validate_weights("weights", weights, len(self.endpoints), "edge")
        names = []
        if self.endpoints.dtype == object:
            names = [endpoint for endpoint in self.endpoints.flat if isinstance(endpoint, str)]
        self.uses_names |= bool(names)

        # Validate the endpoints now, unless they may be levels ("Elm" or "town=Elm"), which need the data.
        lists_names = self.uses_names and isinstance(self.on, tuple)
        may_be_levels = isinstance(self.on, str) or (
            lists_names and (len(self.on) == 1 or "=" in "".join(names))
        )
        columns = None if may_be_levels else self.infer_columns()
        if columns:
            self._resolve_endpoints(self.resolve_nodes(columns))

    @property
    def _has_integer_endpoints(self) -> bool:
        """Whether the endpoints are integers that the user wrote, and not rows of an adjacency matrix."""
        return self.endpoints.dtype != object and not self._adjacency_size and len(self.endpoints) > 0

    @property
    def has_only_endpoints(self) -> bool:
        """Whether integer endpoints are all that declares the nodes."""
        return self.on is None and self._has_integer_endpoints

    def _are_endpoints_indices(self, node_count: int) -> bool:
        return bool(0 <= self.endpoints.min() <= self.endpoints.max() < node_count)

    def _are_endpoints_labels(self, nodes: Nodes) -> bool:
        """Return whether the integer endpoints are labels of `nodes`, and not indices into them."""
        columns = nodes.columns
        if not self._has_integer_endpoints or nodes.factor or not columns.variables:
            return False
        if self.lists_labels(columns):
            return True
        is_labeled_signal = self.on is None and columns.axis is not None and columns.axis.has_integer_labels
        if self._are_endpoints_indices(len(nodes)) and not is_labeled_signal:
            return False
        return set(map(str, np.unique(self.endpoints))) <= nodes.map_keys_to_nodes().keys()

    def find_integer_labels(self, row_index: Any, point_count: int) -> Sequence[int] | None:
        if isinstance(self.on, tuple):
            return super().find_integer_labels(row_index, point_count)
        if not self._has_integer_endpoints or is_default_index(row_index) or row_index.dtype.kind not in "iu":
            return None
        labels = np.asarray(row_index)
        if not np.isin(self.endpoints, labels).all():
            return None
        if not self._are_endpoints_indices(point_count):
            return row_index
        ambiguous = self.endpoints[labels[self.endpoints] != self.endpoints]
        if len(ambiguous):
            raise InputError(
                f"edges contains {ambiguous[0]}, which is both a row number of y and the label of another "
                "row. Pass on=y.index to read the edges as labels, or y.to_numpy() to read them as row "
                "numbers."
            )
        return None

    def infer_columns(self) -> CoefficientMap | None:
        endpoints = self.endpoints
        if self.on is None and self._adjacency_size:
            return CoefficientMap(self._adjacency_size)
        are_listed = self.lists_integers and self._has_integer_endpoints and np.isin(endpoints, self.on).all()
        if are_listed and not self._are_endpoints_indices(len(self.on)):
            return make_named_columns(self.on)
        if self.on is not None or not len(endpoints):
            return super().infer_columns()
        if endpoints.dtype != object:
            return CoefficientMap(max(int(endpoints.max()), 0) + 1)
        are_names = all(isinstance(endpoint, str) for endpoint in endpoints.ravel())
        return make_named_columns(dict.fromkeys(endpoints.ravel())) if are_names else None

    def build_block(self, columns: CoefficientMap) -> Block:
        nodes = self.resolve_nodes(columns)
        tails, heads = np.ascontiguousarray(self._resolve_endpoints(nodes).T)
        graph = GraphOperator(len(nodes), tails, heads, 1.0)
        rows = graph if self.weights is None else scale_rows(graph, self.weights)
        format_label = _make_edge_formatter(nodes.get_key, graph)
        if self.degree:
            rows = _multiply_incidence(as_matrix(rows), self.degree)
        if self.degree % 2:
            format_label = _make_node_formatter(nodes)
        return nodes.make_block(rows, format_label, "a constant on each connected component")

    def update_columns(self, columns: CoefficientMap) -> CoefficientMap:
        nodes = self.resolve_nodes(columns)
        edges = self._resolve_endpoints(nodes)
        return _add_graph_edges(nodes, edges if self.weights is None else edges[self.weights > 0])

    def _resolve_endpoints(self, nodes: Nodes) -> Array:
        """Convert the endpoints to indices into `nodes`. An integer is an index unless it can be a key."""
        endpoints = self.endpoints
        node_count = len(nodes)
        if self._are_endpoints_labels(nodes):
            endpoints = endpoints.astype(str).astype(object)
        if self._adjacency_size not in (None, node_count):
            raise InputError(
                f"The adjacency matrix has {self._adjacency_size} rows, but the graph is on {node_count} "
                "coefficients. Pass a row for each, or select the coefficients with on=."
            )
        levels = nodes.factor.levels if nodes.factor else None
        accepts_indices = (
            bool(self._adjacency_size) or not levels or all(isinstance(level, str) for level in levels)
        )
        nodes_by_key = {}
        if endpoints.dtype != object and accepts_indices:
            indices = endpoints
        else:
            nodes_by_key = nodes.map_keys_to_nodes() if nodes.columns.variables else {}
            resolved = [
                endpoint if accepts_indices and _is_index(endpoint) else nodes_by_key.get(endpoint, -1)
                for endpoint in endpoints.ravel().tolist()
            ]
            indices = np.array(resolved, np.intp).reshape(-1, 2)

        if indices.size and not 0 <= indices.min() <= indices.max() < node_count:
            edge, side = divmod(int(np.argmax((indices < 0) | (indices >= node_count))), 2)
            endpoint = endpoints[edge].tolist()[side]
            if accepts_indices and _is_index(endpoint):
                hint = f"Pass indices from 0 to {node_count - 1}."
            else:
                hint = _format_unknown_node_hint(endpoint, nodes_by_key, nodes)
            raise InputError(f"Edge {edge} leads to {endpoint!r:.60}, which is not among the nodes. {hint}")
        is_loop = indices[:, 0] == indices[:, 1]
        if is_loop.any():
            edge = int(is_loop.argmax())
            raise InputError(f"Edge {edge} joins {endpoints[edge].tolist()[0]!r:.60} to itself. Drop it.")
        return indices


def _make_edge_formatter(get_key: Callable[[Any], Any], graph: GraphOperator) -> Callable[[int], str]:
    return lambda edge: f"{get_key(graph.heads[edge])} vs {get_key(graph.tails[edge])}"


def _make_node_formatter(nodes: Nodes) -> Callable[[int], str]:
    return lambda node: f"{nodes.get_key(node)} vs its neighbors"


def _add_graph_edges(nodes: Nodes, edges: Array) -> CoefficientMap:
    """Return the coefficient map of `nodes`, with `edges` between them appended to its own."""
    columns = nodes.columns
    if nodes.column_indices is not None:
        edges = nodes.column_indices[edges]
    if columns.graph_edges is not None:
        edges = np.vstack([columns.graph_edges, edges])
    return replace(columns, graph_edges=edges)


def _multiply_incidence(B: Matrix, degree: int) -> Matrix:
    """Return the product ... B B' B with `degree` + 1 factors."""
    D = B
    for step in range(1, degree + 1):
        left = sp.csr_array(B.T) if step % 2 else B
        row_bounds = np.minimum((left != 0) @ np.diff(D.indptr).astype(float), B.shape[1])
        description = f"A graph of degree {degree}"
        limits.check_size_limit(limits.SPARSE_ENTRIES, row_bounds.sum(), description, "Lower the degree.")
        D = to_canonical_csr(left @ D)
    return D


def _check_all_pairs_size(p: int) -> None:
    hint = "Use chain, or a graph of the relevant pairs."
    limits.check_size_limit(limits.SPARSE_ENTRIES, p * (p - 1), f"all_pairs on {p:,} coefficients", hint)


def _check_grid_size(shape: tuple[int, ...]) -> None:
    edge_count = sum(prod(shape) // side * (side - 1) for side in shape)
    hint = "Use a smaller one."
    limits.check_size_limit(limits.SPARSE_ENTRIES, 2 * edge_count, f"A grid of shape {shape}", hint)


def _validate_cell_count(shape: tuple[int, ...], coef_count: int) -> None:
    if coef_count != prod(shape):
        raise InputError(
            f"A grid of shape {shape} has {prod(shape)} cells, but it is on {coef_count} coefficients. "
            "Select one coefficient for each cell."
        )


def _build_grid_operator(shape: tuple[int, ...]) -> GraphOperator:
    sides = tuple(side for side in shape if side > 1)
    return GridOperator(sides) if len(sides) > 1 else ChainOperator(prod(shape))


def _format_unknown_node_hint(endpoint: Any, nodes_by_key: dict[Any, int], nodes: Nodes) -> str:
    """Return the hint for an `endpoint` that is neither an index nor the key of a node."""
    if not nodes_by_key:
        return "Use indices, or name the coefficients: by the columns of X, or by the index of y."
    suggestion = suggest_name(endpoint, nodes_by_key)
    if nodes.factor:
        return f"{suggestion} A level with no rows must be declared, in a {FACTOR_TYPE_NAMES}."
    if factor := nodes.columns.find_factor_with_level(endpoint):
        return f"It is a level of {factor.name!r:.60}: pass on={factor.name!r:.60}."
    return suggestion


def _is_index(endpoint: Any) -> bool:
    is_integer = isinstance(endpoint, int | Integral) and not isinstance(endpoint, bool)
    return is_integer and abs(int(endpoint)) < MAX_INDEX_MAGNITUDE
