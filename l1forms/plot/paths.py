"""Plots of a path: its coefficients, its Lagrange multiplier lam(t) and its value function V(t)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from l1forms.errors import InputError
from l1forms.modeling.model import Model
from l1forms.modeling.path import Path
from l1forms.plot.constraint_region import ball
from l1forms.plot.labels import RADIUS_LABEL, format_number, separate_labels, truncate_names
from l1forms.plot.path_data import PathCurves
from l1forms.plot.signals import signal
from l1forms.plot.style import (
    BLUE,
    COLORS,
    GRAY,
    LIGHT_GRAY,
    LITERAL_TEXT,
    RED,
    Axes,
    Figure,
    add_legend,
    add_legend_below,
    create_subplots,
    draw_fit_marker,
    prepare_axes,
    prevent_duplicate_display,
)
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Problem
from l1forms.utils.hints import import_optional
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array
from l1forms.utils.validation import validate_bool

MAX_UNLABELED_LINES = 1000
MAX_KNOT_LINES = 30
MIN_KNOTS_FOR_SMALL_MARKERS = 25
# The values of `PathCurves.midpoint_lam_ratio` below which the axes are logarithmic by default.
COEFFICIENT_LOG_THRESHOLD = 0.1
MULTIPLIER_LOG_THRESHOLD = 1e-3
LOG_SAMPLE_COUNT = 200
LAM_AXIS_PADDING = 1.12  # the upper limit of the axis, divided by the largest lam shown
LABEL_HEIGHT = 11  # typographic points


@show_progress("Plotting", None)
def coefficients(
    path: Path | Model,
    against: Literal["lam", "radius"] = "lam",
    *,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot each coefficient along a path, with the most regularized fit on the left.

    Parameters
    ----------
    path : Path or Model
        The path, or a model whose path is computed.
    against : {"lam", "radius"}, default "lam"
        The quantity on the x axis.
    log : bool, optional
        Whether the x axis is logarithmic. By default it is if half of the radius range would otherwise
        lie in the last tenth of the lam axis.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = lf.plot.coefficients(lf.lasso(None, [4, 2]), "radius")
    >>> [label.get_text() for label in ax.texts]
    ['b[0]', 'b[1]']
    """
    if not isinstance(against, str) or against not in ("lam", "radius"):
        raise InputError(f'against must be "lam" or "radius"; got {against!r:.60}.')
    is_against_lam = against == "lam"
    curves = PathCurves(path)
    if log is None:
        log = is_against_lam and curves.midpoint_lam_ratio < COEFFICIENT_LOG_THRESHOLD
    else:
        log = validate_bool("log", log)

    traces = curves.compute_traces()
    unlabeled_indices = traces.sample_unlabeled_indices(MAX_UNLABELED_LINES)
    knots = traces.lam if is_against_lam else traces.radius
    x = knots
    coef = traces.coef[:, np.r_[traces.labeled_indices, unlabeled_indices]]
    ax = prepare_axes(ax, "λ, decreasing" if is_against_lam else RADIUS_LABEL, curves.coefficient_label)
    if log and (x > 0).any():
        x, coef = _resample_coefficients(x, coef)
        ax.set_xscale("log")
    if curves.has_knot_markers and len(curves.path.lam) <= MAX_KNOT_LINES:
        for knot in knots[knots >= x.min()]:
            ax.axvline(knot, color=LIGHT_GRAY, linewidth=0.6, linestyle=":", zorder=0)
    if coef.min(initial=np.inf) <= 0 <= coef.max(initial=0):
        ax.axhline(0, color=GRAY, linewidth=0.6, zorder=0)

    names = truncate_names(curves.get_coefficient_names(traces.labeled_indices))
    if len(unlabeled_indices):
        _draw_unlabeled_lines(ax, x, coef[:, len(names) :])
    for index, name in enumerate(names):
        line_format = "-" if index < len(COLORS) else "--"
        if len(x) == 1:
            line_format = "o"
        ax.plot(x, coef[:, index], line_format, color=COLORS[index % len(COLORS)], linewidth=1.6, gid=name)
    if x[0] != x[-1]:
        ax.set_xlim(x[0], x[-1])
    _label_line_ends(ax, names, coef[-1, : len(names)])

    caption = traces.format_omitted_count(len(unlabeled_indices))
    if caption:
        ax.text(
            0.02, 0.98, caption, transform=ax.transAxes, va="top", fontsize="small", backgroundcolor="white"
        )
    return ax


def _resample_coefficients(x: Array, coef: Array) -> tuple[Array, Array]:
    """Interpolate on a geometric grid without 0, because a linear segment is curved on a log axis."""
    positive_x = x[x > 0]
    grid_start = positive_x.min() if x.all() else positive_x.min() / 10
    grid = np.geomspace(grid_start, x.max(), LOG_SAMPLE_COUNT)
    knot_indices = np.arange(len(x))
    sign = -1 if x[0] > x[-1] else 1
    # Interpolating by knot index keeps both ends of a step, which have the same x.
    indices = np.union1d(knot_indices[x > 0], np.interp(sign * grid, sign * x, knot_indices))
    columns = [np.interp(indices, knot_indices, column) for column in coef.T]
    return np.interp(indices, knot_indices, x), np.reshape(columns, (-1, len(indices))).T


def _draw_unlabeled_lines(ax: Axes, x: Array, coef: Array) -> None:
    segments = np.stack(np.broadcast_arrays(x, coef.T), axis=-1)
    alpha = float(np.clip(10 / np.sqrt(len(segments)), 0.25, 1)) * 0.6
    collections = import_optional("matplotlib.collections", "plot")
    ax.add_collection(
        collections.LineCollection(segments, colors=GRAY, linewidths=0.5, alpha=alpha, zorder=1)
    )


def _label_line_ends(ax: Axes, names: list[str], end_values: Array) -> None:
    """Write each name in the right margin, with a leader to the end of its line."""
    bottom, top = ax.get_ylim()
    axes_height = ax.bbox.height * 72 / ax.figure.dpi  # typographic points
    min_gap = min(LABEL_HEIGHT / axes_height, 1 / max(len(names), 1))
    positions = separate_labels((end_values - bottom) / (top - bottom), min_gap)
    for index, name in enumerate(names):
        leader_style = {
            "arrowstyle": "-",
            "color": COLORS[index % len(COLORS)],
            "linewidth": 0.7,
            "relpos": (0, 0.5),
            "shrinkA": 0,
            "shrinkB": 1,
            "patchA": None,
        }
        ax.annotate(
            name,
            (1, end_values[index]),
            (1.05, positions[index]),
            xycoords=("axes fraction", "data"),
            textcoords="axes fraction",
            arrowprops=leader_style,
            annotation_clip=False,
            fontsize="small",
            va="center",
            **LITERAL_TEXT,
        )


def _draw_radius_curve(
    ax: Axes,
    curves: PathCurves,
    samples: tuple[Array, Array],
    knot_values: Array,
    *,
    marked_radius: float,
    slack_label: str,
) -> None:
    """Draw a function of t, its knots, and its constant extension to at least `marked_radius`."""
    radii, values = samples
    ax.plot(radii, values, color=BLUE, linewidth=2)
    if curves.has_knot_markers:
        ax.plot(
            curves.path.radius,
            knot_values,
            "o",
            color=BLUE,
            label="knots",
            zorder=3,
            markerfacecolor="white",
            markersize=5 if len(knot_values) < MIN_KNOTS_FOR_SMALL_MARKERS else 3,
        )
    if curves.has_slack_range:
        slack_range = [radii[-1], max(marked_radius, curves.max_radius)]
        ax.plot(slack_range, [values[-1]] * 2, color=BLUE, linewidth=2, dashes=(2, 1), label=slack_label)


@show_progress("Plotting", None)
def multiplier(
    path: Path | Model,
    *,
    radius: float | None = None,
    lam: float | None = None,
    log: bool | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the Lagrange multiplier lam(t) against the radius t, with its knots.

    With the quantile loss it is a step function. A horizontal segment is a `radius_interval`, and a vertical
    one a `lam_interval`.

    Parameters
    ----------
    path : Path or Model
        The path, or a model whose path is computed.
    radius, lam : float, optional
        Pass one of them to mark that fit.
    log : bool, optional
        Whether both axes are logarithmic away from 0. By default they are if half of the radius range
        would otherwise lie in the last thousandth of the lam axis, unless lam_max is infinite.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = lf.plot.multiplier(lf.lasso(None, [4, 2], loss="rss"), radius=4)
    >>> ax.get_legend_handles_labels()[1]
    ['knots', 'slack: λ = 0', 't = 4, λ = 2', 'any λ ≥ 8 at t = 0']
    """
    curves = PathCurves(path)
    path = curves.path
    marker = None
    if radius is not None or lam is not None:
        marker = curves.compute_coordinates(curves.select_fit(radius, lam))
    ax = prepare_axes(ax, RADIUS_LABEL, "multiplier λ(t)")
    if log is None:
        log = curves.midpoint_lam_ratio < MULTIPLIER_LOG_THRESHOLD and not curves.has_infinite_lam_max
    else:
        log = validate_bool("log", log)
    log = log and len(path.lam) > 1 and curves.min_radius >= 0

    if log:
        samples, lam_threshold = _set_log_scales(ax, path)
        top = 3 * path.lam[0]
    else:
        samples = (path.radius, path.lam)
        top = LAM_AXIS_PADDING * curves.max_visible_lam
    marked_radius = 0 if marker is None else marker.radius
    _draw_radius_curve(ax, curves, samples, path.lam, marked_radius=marked_radius, slack_label="slack: λ = 0")

    if marker is not None:
        if marker.lam < np.inf:
            top = max(top, LAM_AXIS_PADDING * marker.lam)
        guide_radii = [min(marker.radius, curves.min_radius), marker.radius, marker.radius]
        ax.plot(guide_radii, [marker.lam, marker.lam, 0], color=GRAY, linewidth=0.8, linestyle="--")
        label = f"t = {format_number(marker.radius)}, λ = {format_number(marker.lam)}"
        draw_fit_marker(ax, marker.radius, marker.lam, label)
    if not curves.has_infinite_lam_max and path.lam[0] > path.lam_min:
        label = f"any λ ≥ {format_number(path.lam[0])} at t = {format_number(curves.min_radius)}"
        ax.plot([curves.min_radius] * 2, [path.lam[0], top], ":", color=BLUE, linewidth=2, label=label)

    if path.is_truncated:
        ax.plot(path.radius[-1], path.lam[-1], ">", color=BLUE, label="λ > 0 at every radius")

    if log:
        ax.set_ylim(-0.2 * lam_threshold, top)
        add_legend_below(ax)  # on log axes, the curve passes through the upper right corner
    else:
        ax.set_ylim(-0.04 * top, top)
        if ax.get_legend_handles_labels()[0]:
            add_legend(ax, "upper right")
    return ax


def _set_log_scales(ax: Axes, path: Path) -> tuple[tuple[Array, Array], float]:
    """Make both axes symlog. Return dense samples of (t, lam), and the lam axis's linear threshold."""
    radii = path.radius
    lams = path.lam
    radius_scale = np.interp(-lams[0] / 2, -lams, radii) or radii[-1]
    lam_scale = np.interp(0.9 * radii[-1], radii, lams) or lams[0]
    lam_threshold = 10 ** np.floor(np.log10(lam_scale))
    ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(radius_scale)))
    ax.set_yscale("symlog", linthresh=lam_threshold)

    radius_grid = np.geomspace(radius_scale / 10, radii[-1], LOG_SAMPLE_COUNT)
    lam_grid = np.geomspace(lam_scale / 10, lams[0], LOG_SAMPLE_COUNT)
    extra_radii = np.r_[radius_grid, np.interp(-lam_grid, -lams, radii)]
    extra_radii = extra_radii[extra_radii > radii[0]]
    sampled_radii = np.r_[radii, extra_radii]
    sampled_lams = np.r_[lams, np.interp(extra_radii, radii, lams)]
    order = np.lexsort((-sampled_lams, sampled_radii))
    return (sampled_radii[order], sampled_lams[order]), lam_threshold


@show_progress("Plotting", None)
def value(
    path: Path | Model, *, radius: float | None = None, lam: float | None = None, ax: Axes | None = None
) -> Axes:
    """Plot V(t) = min {Q(b) : P(b) <= t}, and its tangent of slope -lam at one fit.

    Parameters
    ----------
    path : Path or Model
        The path, or a model whose path is computed. V includes the penalties of any other terms.
    radius, lam : float, optional
        Pass one of them to select the fit. By default, the tangent is nearly parallel to the chord of V.
    ax : matplotlib.axes.Axes, optional
        The Axes to draw on. By default a new figure is created.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = lf.plot.value(lf.lasso(None, [4, 2], loss="rss"), radius=4)
    >>> ax.get_legend_handles_labels()[1][:3]
    ['knots', 'slack: V is constant', 't = 4, V = 2']
    """
    curves = PathCurves(path)
    fit = curves.select_fit(radius, lam)
    marker = curves.compute_coordinates(fit)
    ax = prepare_axes(ax, RADIUS_LABEL, curves.value_label)
    _draw_radius_curve(
        ax,
        curves,
        curves.compute_value_curve(),
        curves.knot_values,
        marked_radius=marker.radius,
        slack_label="slack: V is constant",
    )
    marker_label = f"t = {format_number(marker.radius)}, V = {format_number(marker.value)}"
    draw_fit_marker(ax, marker.radius, marker.value, marker_label)

    limits = {"xlim": ax.get_xlim(), "ylim": ax.get_ylim()}  # the tangent must not extend the axes
    tangent_label = f"tangent, slope −λ = {format_number(-marker.lam)}"
    ax.plot(*curves.compute_tangent(fit), color=RED, linewidth=1.4, label=tangent_label)
    ax.set(**limits)
    add_legend(ax, "upper right")
    return ax


@show_progress("Plotting", None)
def overview(
    path: Path | Model,
    *,
    radius: float | None = None,
    lam: float | None = None,
    ax: Sequence[Axes] | Array | None = None,
) -> Figure:
    """Plot the coefficients, lam(t) and V(t) in one figure, and mark the same fit in each panel.

    A least-squares model with two coefficients also gets the panel of `ball`, and a signal that of `signal`.

    Parameters
    ----------
    path : Path or Model
        The path, or a model whose path is computed.
    radius, lam : float, optional
        Pass one of them to select the fit. The default is that of `value`.
    ax : sequence of matplotlib.axes.Axes, optional
        Three Axes, or four to include the ball or the signal. By default a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> len(lf.plot.overview(lf.lasso(None, [4, 2]), radius=4).axes)
    4
    """
    curves = PathCurves(path)
    path = curves.path
    fit = curves.select_fit(radius, lam)
    plot_fit = _select_fit_plot(path)
    axes: Any = ax
    if axes is None:
        axes = create_subplots(2, 2, (9.5, 7.6)) if plot_fit else create_subplots(1, 3, (12.5, 3.9))
        prevent_duplicate_display(axes.flat[0].figure)
    panels = np.ravel(axes)
    valid_counts = (3, 4) if plot_fit else (3,)
    if len(panels) not in valid_counts:
        expected = " or ".join(map(str, valid_counts))
        raise InputError(f"ax must be None or contain {expected} Axes; got {len(panels)}.")

    if plot_fit and len(panels) == 4:
        plot_fit(fit, ax=panels[0])
    coefficient_ax, multiplier_ax, value_ax = panels[-3:]
    marked_radius = curves.compute_coordinates(fit).radius
    coefficients(path, "radius", ax=coefficient_ax)
    if marked_radius <= path.radius[-1]:
        coefficient_ax.axvline(marked_radius, color=GRAY, linewidth=0.8, linestyle="--")
    radius = marked_radius if lam is None else None
    multiplier(path, radius=radius, lam=lam, ax=multiplier_ax)
    value(path, radius=radius, lam=lam, ax=value_ax)
    return value_ax.figure


def _select_fit_plot(path: Path) -> Callable[..., Axes] | None:
    """Return the function that draws the overview's fourth panel, or None if it has only three."""
    problem = path.canonical.convex_problem
    if isinstance(problem, Problem) and problem.design.p == 2:
        return ball
    if isinstance(problem.quadratic, SignalModel):
        return signal
    return None
