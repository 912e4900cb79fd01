"""A regularization path, in the user's units."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.fit import Fit
from l1forms.modeling.path_events import find_events
from l1forms.optimality.optimum import Optimum
from l1forms.optimality.warm_start import solve_from_face
from l1forms.paths.base import PathData
from l1forms.paths.continuation import Curve
from l1forms.paths.dispatch import trace_path
from l1forms.problem.problem import Hyperparameters, Problem
from l1forms.utils import limits
from l1forms.utils.arrays import make_readonly
from l1forms.utils.progress import show_progress, track_progress
from l1forms.utils.report import Report
from l1forms.utils.table import Table
from l1forms.utils.typing import Array

if TYPE_CHECKING:
    from collections.abc import Sequence

    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

TRUNCATION_NOTE = (
    "The path ends at a positive lam: radius_max is infinite, because the loss has no minimizer with a "
    "finite penalty. Pass lam_min to end elsewhere."
)


@dataclass(frozen=True, eq=False, repr=False)
class Path(Report):
    """The solutions of a model as one term's lam decreases, from `Model.path`.

    Each array has one entry, or one row, per knot.

    Attributes
    ----------
    term : int
        The index of the term that varies.
    lam_min : float
        The lam at which the path ends.
    is_truncated : bool
        Whether the path was requested down to lam = 0, but ends at a positive `lam_min` because the loss has
        no minimizer, as with separated classes. Then `radius_max` is infinite.

    Examples
    --------
    >>> path = lf.lasso(None, [4, 2], loss="rss").path()
    >>> path.lam.round(6), path.radius.round(6)
    (array([8., 4., 0.]), array([0., 2., 6.]))
    """

    canonical: CanonicalModel
    term: int
    others: Hyperparameters  # the user's lam of the other terms, with 0 for this one
    lam_min: float
    path_data: PathData
    is_truncated: bool = False

    _exported_attributes = (
        "term",
        "exact",
        "is_truncated",
        "lam",
        "radius",
        "loss",
        "df",
        "coef",
        "intercept",
        "names",
    )
    _optional_attributes = ("df",)

    @property
    def statement(self) -> CanonicalModel:
        """The model's data and terms, in canonical form."""
        return self.canonical

    @property
    def exact(self) -> bool:
        """Whether the knots are all the kinks, so that linear interpolation between them is exact."""
        return self.path_data.exact

    @cached_property
    def lam(self) -> Array:
        """The lam at each knot, in decreasing order. The last is `lam_min`."""
        lam = np.maximum(self.path_data.lam * self.canonical.loss_unit, self.lam_min)
        lam[-1] = self.lam_min
        return make_readonly(lam)

    @cached_property
    def radius(self) -> Array:
        """The value of the term at each knot, which is the radius whose multiplier is `lam`."""
        return make_readonly(self.path_data.radius.copy())

    @cached_property
    def loss(self) -> Array:
        """The loss V(radius) at each knot, on the model's loss scale."""
        canonical_loss = self.path_data.loss + self.canonical.columns.rss_constant / 2
        return make_readonly(canonical_loss * self.canonical.loss_unit)

    @cached_property
    def df(self) -> Array:
        """The degrees of freedom just above each `lam`, excluding the intercept.

        Raises InputError if the fits have none, as when they are not `exact`.
        """
        if not (isinstance(self.path_data, Curve) and self.exact):
            return make_readonly(self.path_data.df.copy())
        lams, knot_indices = np.unique(self.lam, return_inverse=True)
        midpoints = (lams + np.append(lams[1:], 3 * lams[-1])) / 2
        df = [
            self.at(lam=lam).df for lam in track_progress(midpoints, "Counting degrees of freedom", len(lams))
        ]
        return make_readonly(np.array(df, float)[knot_indices])

    @property
    def coef(self) -> Array:
        """The coefficients, with one row per knot. The array is built on first access."""
        return self._coef_and_intercept[0]

    @cached_property
    def intercept(self) -> Array:
        """The intercept at each knot, or zeros if the model has none."""
        if self.canonical.convex_problem.design.has_intercept:
            return self._coef_and_intercept[1]
        return make_readonly(np.zeros(len(self.lam)))

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each column of `coef`."""
        return self.canonical.columns.names

    @cached_property
    def _coef_and_intercept(self) -> tuple[Array, Array]:
        columns = self.canonical.columns
        problem = self.canonical.convex_problem
        knot_count = len(self.lam)
        limits.check_size_limit(
            limits.STORED_ENTRIES,
            knot_count * columns.count,
            f"path.coef, with {knot_count:,} knots of {columns.count:,} coefficients,",
            "Compute single fits with path.at(lam=...), or stop earlier with lam_min.",
        )
        coef = np.empty((knot_count, columns.count))
        intercept = np.empty(knot_count)
        if isinstance(self.path_data, Curve):
            centers = [optimum.center for optimum in self.path_data.optima]
        else:
            centers = [problem.quadratic.y_mean] * knot_count
        rows = enumerate(zip(centers, self.path_data.iter_coefs(), strict=True))
        for knot_index, (center, b) in track_progress(rows, "Building the coefficients", knot_count):
            np.add(columns.to_user(b), 0.0, out=coef[knot_index])  # converts -0.0 to 0.0
            intercept[knot_index] = problem.design.compute_intercept(center, b)
        return make_readonly(coef), make_readonly(intercept)

    @show_progress("Solving", None)
    def at(self, *, lam: float | None = None, radius: float | None = None) -> Fit:
        """Compute the certified fit at one lam or one radius, with a warm start from the path.

        Parameters
        ----------
        lam, radius : float, optional
            Exactly one of the two, for the term that varies. It need not be a knot.

        Returns
        -------
        Fit
            The same fit as `Model.solve` returns.

        Examples
        --------
        >>> lf.lasso(None, [4, 2], loss="rss").path().at(radius=4).coef.round(6)
        array([3., 1.])
        """
        if (lam is None) == (radius is None):
            raise InputError(
                f"path.at got lam={lam!r:.60} and radius={radius!r:.60}. Pass exactly one of the two."
            )
        canonical = self.canonical
        path_data = self.path_data
        unvalidated = self.others.replace_term(self.term, lam, radius)
        user_parameters = canonical.validate_parameters(*unvalidated)
        hyperparameters = canonical.to_canonical(user_parameters)
        canonical_lam = hyperparameters.lam[self.term]
        if canonical_lam is None:
            radius = hyperparameters.radius[self.term] or 0.0
            insertion_index = np.searchsorted(path_data.radius, radius)
            canonical_lam = float(np.interp(radius, path_data.radius, path_data.lam))
        else:
            insertion_index = np.searchsorted(-path_data.lam, -canonical_lam)
        knot_index = min(int(insertion_index), len(path_data.lam) - 1)
        problem = canonical.convex_problem
        optimum: Optimum
        if isinstance(problem, Problem):
            warm_start = path_data.build_candidate(problem, hyperparameters, knot_index, canonical_lam)
            optimum = solve_from_face(problem, hyperparameters, warm_start)
        else:
            assert isinstance(path_data, Curve)
            optimum = canonical.route.solve_problem(hyperparameters, "auto", path_data.optima[knot_index])
        return Fit(canonical, optimum, user_parameters)

    @show_progress("Listing the events", None)
    def get_events(self) -> Table:
        """Tabulate the coefficients, differences and groups that become nonzero or zero at each knot.

        Returns
        -------
        Table
            One row per event, in order of decreasing lam, with the columns `knot` (an index of `lam`), `lam`,
            `radius`, `event`, `name` and, for a model with several terms, `term`. Just below its lam, a
            coefficient or group "enters" or "leaves" the model, and a difference "splits" or "fuses".

        Raises
        ------
        InputError
            If the fits are not `exact`, and so have no exact zeros.

        Examples
        --------
        >>> events = lf.generalized_lasso(None, [0, 3, 4], lf.chain()).path().get_events()
        >>> [(row["event"], row["name"]) for row in events]
        [('splits', 'b[0], b[1]'), ('splits', 'b[1], b[2]')]
        """
        canonical = self.canonical
        term_indices = [index for index, lam in enumerate(self.others.lam) if lam or index == self.term]
        events = find_events(canonical.convex_problem, canonical.columns, self.path_data, term_indices)
        knots = np.array([event.knot_index for event in events], int)
        columns: dict[str, Any] = {"knot": knots, "lam": self.lam[knots], "radius": self.radius[knots]}
        if len(self.others.lam) > 1:
            columns["term"] = [event.term_index for event in events]
        columns["event"] = [event.kind for event in events]
        columns["name"] = [event.name for event in events]
        return Table(columns)

    def plot(
        self, *, radius: float | None = None, lam: float | None = None, ax: Sequence[Axes] | None = None
    ) -> Figure:
        """Plot the coefficients, lam and the loss against the radius. See `l1forms.plot.overview`.

        Parameters
        ----------
        radius, lam : float, optional
            The fit to mark on each panel.
        ax : sequence of matplotlib.axes.Axes, optional
            Three Axes, or four for a signal or a model with two coefficients. By default, a new figure's.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> figure = lf.lasso(None, [4, 2, 1]).path().plot(radius=3)
        """
        from l1forms.plot import overview

        return overview(self, radius=radius, lam=lam, ax=ax)

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached arrays, which would be writable after unpickling."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _build_sections(self) -> list[str]:
        lam = self.lam
        radius = self.radius
        noun = "exact knot" if self.exact else "grid point"
        size = f"1 {noun}" if len(lam) == 1 else f"{len(lam):,} {noun}s"
        prefix = f"term {self.term}, " if len(self.others.lam) > 1 else ""
        return [
            f"Path({prefix}{size}; lam {lam[0]:g} to {lam[-1]:g}, radius {radius[0]:g} to {radius[-1]:g})",
            TRUNCATION_NOTE if self.is_truncated else "",
        ]


def compute_path(
    canonical: CanonicalModel, term_index: int, other_parameters: Hyperparameters, lam_min: float
) -> Path:
    """Return the path of one term down to `lam_min`, with the others penalized as in `other_parameters`."""
    hyperparameters = canonical.to_canonical(other_parameters)
    path_data = trace_path(
        canonical.route, canonical.convex_problem, hyperparameters, term_index, lam_min / canonical.loss_unit
    )
    is_truncated = bool(lam_min == 0 and path_data.lam[-1] > 0)
    if is_truncated:
        lam_min = float(path_data.lam[-1] * canonical.loss_unit)
    return Path(canonical, term_index, other_parameters, lam_min, path_data, is_truncated)
