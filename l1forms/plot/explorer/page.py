"""Assembly of the explorer page.

Each slider position has a frame: the text, SVG path data and pixels of one certified fit. All frames are
computed here and embedded as JSON, so the browser solves nothing.
"""

import json
import pathlib
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from os import PathLike
from string import Template

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.modeling.fit import Fit
from l1forms.modeling.model import Model
from l1forms.modeling.path import Path
from l1forms.modeling.summary import format_objective
from l1forms.plot.explorer.coefficient_lists import build_list_panels
from l1forms.plot.explorer.fit_panels import build_fit_panels, select_factors
from l1forms.plot.explorer.frames import Frame, SliderFit, format_value
from l1forms.plot.explorer.path_panels import build_path_panels
from l1forms.plot.explorer.svg import compute_ticks
from l1forms.plot.path_data import MAX_MARKED_KNOTS, PathCurves
from l1forms.problem.penalties import GroupPenalty
from l1forms.problem.penalty_sum import SumPenalty
from l1forms.utils.filesystem import write_atomically
from l1forms.utils.progress import show_progress, track_progress
from l1forms.utils.table import format_cell
from l1forms.utils.typing import Array, PerTerm

MAX_GRID_RADII = 150  # slider positions, in addition to the knots
MAX_EXTENSION_RADII = 40  # the grid between the default range and a larger opening radius
# Below this `midpoint_lam_ratio`, as for a noisy signal, the useful fits have small radii. A geometric grid
# then covers these fractions of the radius range.
STEEP_PATH_LAM_RATIO = 0.01
STEEP_PATH_RANGE_FRACTIONS = (3e-4, 0.05)
LARGE_DESIGN_ENTRIES = 2_000_000  # n * p above which the slider has a third as many positions
DUPLICATE_RADIUS_TOLERANCE = 1e-9  # relative to the radius range, or to the opening radius
UNICODE_SYMBOLS = {
    "lam": "λ",
    " <= ": "\xa0≤\xa0",
    "||": "‖",
    "D b": "Db",
    "_1": "₁",
    "_2": "₂",
    "^2": "²",
    "sum": "Σ",
}


@dataclass(frozen=True, repr=False)
class Page:
    """The result of `explore`: an HTML document that needs no network and no kernel.

    Attributes
    ----------
    html : str
        The complete document. A notebook displays it in an iframe.

    Examples
    --------
    >>> lf.explore(lf.lasso(None, [0])).html.splitlines()[0]
    '<!doctype html>'
    """

    html: str

    def save(self, path: str | PathLike[str]) -> None:
        """Write the document as UTF-8.

        Parameters
        ----------
        path : str or path-like
            The output file, which is replaced if it exists.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     file = pathlib.Path(directory, "page.html")
        ...     lf.explore(lf.lasso(None, [0])).save(file)
        ...     file.exists()
        True
        """
        with write_atomically(pathlib.Path(path)) as temporary_path:
            temporary_path.write_text(self.html, "utf-8")

    def _repr_html_(self) -> str:
        return (
            f'<div><iframe title="Radius and penalty" srcdoc="{escape(self.html)}" '
            'style="width:100%;height:860px;border:0">Run this cell to see the slider.</iframe></div>'
        )

    def __repr__(self) -> str:
        return 'An interactive page. Display it in a notebook, or write it with .save("page.html").'


@show_progress("Building the page", None)
def explore(
    model: Model | Path,
    *,
    term: int | None = None,
    lam: PerTerm | None = None,
    radius: float | None = None,
    title: str | None = None,
) -> Page:
    """Build an HTML page on which a slider, or dragging a chart, varies the radius and lam along a path.

    Parameters
    ----------
    model : Model or Path
        The path, or a model whose path is computed.
    term : int, optional
        The index of the term that varies, for a model with several terms.
    lam : sequence of float or None, optional
        The fixed lam of each other term, with None at index `term`.
    radius : float, optional
        The radius at which the page opens. By default, one where lam is near its mean over the path.
    title : str, optional
        The page's title.

    Returns
    -------
    Page

    Examples
    --------
    >>> page = lf.explore(lf.lasso(None, [4, 2]), radius=4, title="Two coefficients")
    >>> "<h1>Two coefficients</h1>" in page.html
    True
    """
    if isinstance(model, Model):
        model = model.path(term=term, lam=lam)
    elif isinstance(model, Path) and (term is not None or lam is not None):
        raise InputError("term and lam must be None when model is a Path. Omit them, or pass the Model.")
    curves = PathCurves(model)
    path = curves.path
    if radius is None:
        radius = curves.default_radius
    else:
        radius = path.canonical.validate_radius("radius", radius, path.term)
    radii = _insert_opening_radius(curves, _select_slider_radii(curves), radius)
    radii, fits = _solve_at_radii(path, radii)
    initial_index = int(np.abs(radii - radius).argmin())
    slider_fits = [SliderFit(fit, curves.compute_coordinates(fit)) for fit in fits]
    factors = select_factors(fits[-1])
    figures = build_fit_panels(curves, fits, initial_index, factors) + build_path_panels(curves, slider_fits)
    lists = build_list_panels(curves, fits[0], factors)

    knot_radii = set(path.radius) if path.exact else set()
    frames = []
    for slider_radius, slider_fit in zip(radii.tolist(), slider_fits):
        is_knot = slider_radius in knot_radii
        frame = Frame(slider_radius, is_knot, _format_frame_texts(curves, slider_fit, is_knot))
        for panel in figures + lists:
            panel.update_frame(frame, slider_fit)
        frames.append(vars(frame))

    resources = files(__package__)
    html = Template((resources / "page.html").read_text("utf-8")).substitute(
        {placeholder: escape(text) for placeholder, text in _format_headings(path).items()},
        title="From radius to penalty" if title is None else escape(format_cell(title)),
        style=(resources / "page.css").read_text("utf-8"),
        script=(resources / "page.js").read_text("utf-8"),
        figures="\n".join(panel.html for panel in figures),
        lists="\n".join(panel.html for panel in lists),
        last_index=len(frames) - 1,
        initial_index=initial_index,
        frames=json.dumps(frames, separators=(",", ":")).replace("<", r"\u003c"),
    )
    return Page(html)


def _solve_at_radii(path: Path, radii: Array) -> tuple[Array, list[Fit]]:
    """Return the radii and their fits, without an end of a grid path at which no fit can be certified."""
    fits = {}
    for radius in track_progress(radii, "Solving at each radius", len(radii)):
        try:
            fits[radius] = path.at(radius=radius)
        except SolveError:  # the end may be on the boundary of the domain of the loss
            if path.exact or len(radii) == 1 or radius not in path.radius[[0, -1]]:
                raise
    return np.array(list(fits)), list(fits.values())


def _format_headings(path: Path) -> dict[str, str]:
    """Return the text that is the same in all frames, keyed by template placeholder."""
    canonical = path.canonical
    lams = path.others.lam
    constrained_mask = [index == path.term for index in range(len(lams))]
    penalized = format_objective(canonical, [False] * len(lams))
    for index, lam in enumerate(lams):
        if index != path.term:
            penalized += f",  lam{index + 1} = {lam:g}"

    penalty = canonical.convex_problem.penalties[path.term]
    if isinstance(penalty, GroupPenalty):
        penalized_entities = "groups"
    elif isinstance(penalty, SumPenalty):
        penalized_entities = "penalized entries"
    elif penalty.has_user_matrix:
        penalized_entities = "entries of Db"
    else:
        penalized_entities = "coefficients"

    return {
        "constrained": _typeset_formula(format_objective(canonical, constrained_mask)),
        "penalized": _typeset_formula(penalized),
        "penalized_entities": penalized_entities,
    }


def _typeset_formula(formula: str) -> str:
    for ascii_text, symbol in UNICODE_SYMBOLS.items():
        formula = formula.replace(ascii_text, symbol)
    return formula


def _select_slider_radii(curves: PathCurves) -> Array:
    """Return the sorted union of the knots and a grid, without grid radii that duplicate a knot."""
    path = curves.path
    design = path.canonical.convex_problem.design
    divisor = 3 if design.n * design.p > LARGE_DESIGN_ENTRIES else 1
    knot_indices = curves.sample_knot_indices(MAX_MARKED_KNOTS // divisor) if path.exact else [0, -1]
    knots = path.radius[knot_indices]
    radius_range = curves.max_radius - curves.min_radius
    if not radius_range:
        return np.unique(knots)
    grid_count = MAX_GRID_RADII // divisor if len(path.lam) > 1 else 3
    geometric_count = grid_count // 4 if curves.midpoint_lam_ratio < STEEP_PATH_LAM_RATIO else 0
    offsets = radius_range * np.geomspace(*STEEP_PATH_RANGE_FRACTIONS, geometric_count)
    grid = np.union1d(
        compute_ticks(curves.min_radius, curves.max_radius, grid_count - 2 * geometric_count),
        [curves.min_radius + float(f"{offset:.1e}") for offset in offsets],
    )
    knot_distances = np.abs(grid[:, None] - knots).min(axis=1)
    kept_mask = (knot_distances > DUPLICATE_RADIUS_TOLERANCE * radius_range) & (grid > curves.min_radius)
    return np.union1d(grid[kept_mask], knots)


def _insert_opening_radius(curves: PathCurves, radii: Array, radius: float) -> Array:
    """Return `radii` with `radius`, unless it duplicates one of them, and extend `curves` to show it."""
    curves.include_radius(radius)
    if np.isclose(radii, radius, rtol=DUPLICATE_RADIUS_TOLERANCE, atol=0).any():
        return radii
    if radius > radii[-1] and curves.max_radius > curves.min_radius:
        ticks = np.array(compute_ticks(curves.min_radius, curves.max_radius, MAX_EXTENSION_RADII))
        radii = np.union1d(radii, ticks[ticks > radii[-1]])
    return np.union1d(radii, radius)


def _describe_step(curves: PathCurves, radius: float) -> str:
    """Return a sentence on the step of lam(t) that contains `radius`, or "" if there is none."""
    path = curves.path
    if not path.exact or not path.radius[0] < radius <= path.radius[-1]:
        return ""
    lams = path.lam[path.radius == radius]
    if len(lams) > 1:
        return f" Every λ from {lams[-1]:.4g} to {lams[0]:.4g} is a multiplier of this radius."
    index = int(np.searchsorted(path.radius, radius))
    if path.lam[index - 1] == path.lam[index]:
        return f" Every radius from {path.radius[index - 1]:.4g} to {path.radius[index]:.4g} has this λ."
    return ""


def _format_frame_texts(curves: PathCurves, slider_fit: SliderFit, is_knot: bool) -> dict[str, str]:
    """Return the text of the control bar, keyed by element id."""
    term = slider_fit.fit.terms[curves.path.term]
    radius, lam, value = slider_fit.coordinates
    if not term.binding:
        status = "The constraint is inactive: it does not bind."
    elif radius == curves.min_radius and not curves.has_infinite_lam_max:
        status = "This is the minimum radius. Every larger λ gives the same fit."
    else:
        status = "The constraint is active: it binds."
    if is_knot and radius > curves.min_radius:
        status += " This is a knot."
    if radius > curves.max_radius:
        status += " This radius is beyond the right end of the charts."
    status += _describe_step(curves, radius)

    numbers = {
        "radius": radius,
        "lam": lam,
        "optimal-value": value,
        "penalized-objective": slider_fit.penalized_objective,
    }
    texts = {element_id: format_value(number) for element_id, number in numbers.items()}
    texts["status"] = status
    texts["zero-count"] = "not available"
    with suppress(InputError):  # the term has no exact zeros
        texts["zero-count"] = f"{np.count_nonzero(term.zero):,} of {len(term.zero):,}"
    return texts
