"""The picture of a fit: the choice of a view, and the data for its panels."""

from collections.abc import Sequence
from itertools import product
from math import ceil, prod
from typing import Any, get_args

import numpy as np

from l1forms.errors import InputError
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.modeling.data.frames import Variable
from l1forms.modeling.data.interactions import join_labels
from l1forms.modeling.fit import Fit, PlotKind
from l1forms.modeling.level_table import ReferenceLike
from l1forms.modeling.merged_levels import number_merged_sets
from l1forms.plot import effects
from l1forms.plot.graphs import NodePositions, draw_graph
from l1forms.plot.matrices import find_edges
from l1forms.plot.signals import draw_series, infer_image_shape, signal
from l1forms.plot.style import GRAY, Axes, Figure, create_subplots, finish_figure
from l1forms.problem.penalty_sum import expand_sums
from l1forms.utils.progress import show_progress
from l1forms.utils.table import Table, format_label
from l1forms.utils.typing import Array

MAX_PANELS = 12  # of factors, or of the variables of a `kron`
PANEL_SIZE = (5.0, 3.8)  # inches
SERIES_PANEL_SIZE = (5.0, 2.6)
STEM_FIGURE_SIZE = (6.0, 6.0)
MAX_PANEL_STEMS = 10
MAX_FIGURE_STEMS = 25


@show_progress("Plotting", None)
def plot_fit(
    fit: Fit,
    kind: PlotKind | None,
    positions: NodePositions | None,
    reference: ReferenceLike | None,
    ax: Axes | Sequence[Axes] | None,
) -> Figure:
    """Draw the picture of `Fit.plot`."""
    kinds = get_args(PlotKind.__value__)
    if kind is None:
        kind = _select_kind(fit) if positions is None else "graph"
    elif kind not in kinds:
        raise InputError(f"kind is {kind!r:.60}. Pass one of {', '.join(map(repr, kinds))}, or None.")
    for name, value, expected_kind in ("positions", positions, "graph"), ("reference", reference, "effects"):
        if value is not None and kind != expected_kind:
            raise InputError(f"{name} applies to kind={expected_kind!r}, but kind is {kind!r}. Omit it.")
    if kind == "effects":
        drawn = _draw_effects(fit, reference, ax)
    elif kind == "graph":
        drawn = _draw_fitted_graph(fit, positions, ax)
    elif kind == "signal":
        drawn = _draw_signal(fit, ax)
    else:
        drawn = _draw_coefficients(fit, ax)
    return finish_figure(drawn, is_new=ax is None)


def _select_kind(fit: Fit) -> PlotKind:
    columns = fit.canonical.columns
    if columns.factors:
        return "effects"
    is_image = columns.axis is not None and columns.axis.is_image
    if columns.graph_edges is not None and len(columns.graph_edges) and not is_image:
        return "graph"
    is_labeled_set = columns.variables and columns.graph_edges is not None  # named points with no order
    return "signal" if columns.axis and not is_labeled_set else "coefficients"


def _find_merged_groups(fit: Fit) -> Array | None:
    return number_merged_sets(fit.canonical, fit.optimum) if fit.exact else None


def _prepare_panels(ax: Any, panel_count: int, panel_size: tuple[float, float]) -> list[Axes]:
    """Return the user's Axes, or those of a new figure with up to three columns."""
    if ax is not None:
        panels = list(np.ravel(ax))
        if len(panels) != panel_count:
            raise InputError(f"ax has {len(panels)} Axes, but the plot has {panel_count}. Pass that many.")
        return panels
    column_count = min(ceil(np.sqrt(panel_count)), 3)
    row_count = ceil(panel_count / column_count)
    size = column_count * panel_size[0], row_count * panel_size[1]
    panels = list(np.ravel(create_subplots(row_count, column_count, size)))
    for unused in panels[panel_count:]:
        unused.remove()
    return panels[:panel_count]


def _draw_coefficients(fit: Fit, ax: Any) -> Axes:
    """Draw the coefficients in the arrangement that D implies: a matrix, a sequence or a list."""
    columns = fit.canonical.columns
    axis_labels = columns.axis_labels or tuple(map(range, infer_image_shape(fit) or ()))
    if len(axis_labels) == 2:
        groups = _find_merged_groups(fit) if columns.count <= effects.MAX_OUTLINED_CELLS else None
        return effects.draw_cells(ax, fit.coef, groups, axis_labels, ("", ""), "coefficient")
    if columns.count <= MAX_PANEL_STEMS:
        return effects.draw_coefficients(ax, fit.coef, columns.get_name, MAX_PANEL_STEMS)
    operators = (penalty.operator for penalty in expand_sums(fit.canonical.convex_problem.penalties))
    if any(isinstance(operator, ChainOperator | DifferenceOperator) for operator in operators):
        return effects.draw_sequence(ax, fit.coef, columns.get_name)
    [ax] = _prepare_panels(ax, 1, STEM_FIGURE_SIZE)
    return effects.draw_coefficients(ax, fit.coef, columns.get_name, MAX_FIGURE_STEMS)


def _draw_signal(fit: Fit, ax: Any) -> Axes:
    """Draw a signal or an image or, for a `kron` on a few variables, one series for each."""
    axis_labels = fit.canonical.columns.axis_labels
    if fit.canonical.columns.axis is None or len(axis_labels) != 2:
        return signal(fit, ax=ax)
    shape = len(axis_labels[0]), len(axis_labels[1])
    if min(shape) > MAX_PANELS:
        return signal(fit, shape=shape, ax=ax)
    rows = np.arange(prod(shape)).reshape(shape)
    variables, times = axis_labels
    if shape[0] > shape[1]:
        rows = rows.T
        times, variables = axis_labels
    panels = _prepare_panels(ax, len(variables), SERIES_PANEL_SIZE)
    for panel, variable, series_rows in zip(panels, variables, rows):
        draw_series(panel, fit, series_rows, times, format_label(variable))
    return panels[0]


def _draw_fitted_graph(fit: Fit, positions: NodePositions | None, ax: Any) -> Axes:
    columns = fit.canonical.columns
    edges = columns.graph_edges
    if edges is None or not len(edges):
        matrices = [penalty.operator.matrix for penalty in fit.canonical.convex_problem.penalties]
        edges = columns.kept_indices[find_edges(matrices)]
    return draw_graph(
        ax,
        columns,
        edges,
        positions,
        values=fit.fitted.ravel() if columns.axis else fit.coef,
        value_label="fitted value" if columns.axis else "coefficient",
        groups=_find_merged_groups(fit),
    )


def _draw_effects(fit: Fit, reference: ReferenceLike | None, ax: Any) -> Axes:
    """Draw a panel for each factor, or for those with the widest range, and one for the numeric columns."""
    columns = fit.canonical.columns
    if not columns.factors:
        raise InputError('kind is "effects", but the model has no factor. Pass kind="coefficients".')
    table = fit.to_table(reference)
    numeric_indices = [variable.start for variable in columns.variables if variable.levels is None]
    by_range = sorted(columns.factors, key=lambda factor: -np.ptp(fit.coef[factor.span]))
    factors = sorted(by_range[: MAX_PANELS - bool(numeric_indices)], key=lambda factor: factor.start)
    panels = _prepare_panels(ax, len(factors) + bool(numeric_indices), PANEL_SIZE)
    for panel, factor in zip(panels, factors):
        _draw_factor(panel, factor, table)
    _unify_y_limits([panel for panel, factor in zip(panels, factors) if not factor.parents])
    if numeric_indices:
        names = list(map(columns.get_name, numeric_indices))
        effects.draw_coefficients(panels[-1], fit.coef[numeric_indices], names.__getitem__, MAX_PANEL_STEMS)
    if len(factors) < len(columns.factors):
        note = f"the {len(factors)} of {len(columns.factors):,} factors with the widest range of effects"
        panels[0].figure.suptitle(note, fontsize="medium", color=GRAY)
    return panels[0]


def _unify_y_limits(panels: Sequence[Axes]) -> None:
    """Give `panels` one vertical scale, so that a small effect does not look like a large one."""
    limits = [panel.dataLim.intervaly for panel in panels]
    for panel in panels:
        panel.update_datalim([(0, np.min(limits)), (0, np.max(limits))], updatex=False)
        panel.autoscale_view(scalex=False)


def _draw_factor(ax: Axes, factor: Variable, table: Table) -> None:
    has_log_link = "relativity" in table.columns
    value_label = "relativity" if has_log_link else "coefficient"
    values = table["relativity" if has_log_link else "coef"][factor.span]
    numbers = table["group"][factor.span]
    groups: Array = np.array([-1 - index if group is None else group for index, group in enumerate(numbers)])
    levels = factor.levels or ()
    if factor.parents:
        *leading, last = factor.parents
        row_labels = leading[0].levels or ()
        if len(leading) > 1:
            row_labels = tuple(map(join_labels, product(*(parent.levels or () for parent in leading))))
        axis_names = ":".join(parent.name for parent in leading), last.name
        cell_groups = groups if groups.max() >= 0 else None
        effects.draw_cells(ax, values, cell_groups, (row_labels, last.levels or ()), axis_names, value_label)
    else:
        effects.draw_levels(
            ax,
            levels,
            values,
            groups,
            table["weight"][factor.span],
            is_ordered=factor.ordered,
            value_label=value_label,
            baseline=float(has_log_link),
        )
    effects.add_factor_title(ax, factor.name, len(levels), len(set(numbers) - {None}))
