"""A certified solution, in the user's units."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from l1forms.errors import InputError
from l1forms.linalg.operator import scatter_values
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.data.unseen_levels import UnseenPolicy
from l1forms.modeling.level_table import ReferenceLike, tabulate_levels
from l1forms.modeling.merged_levels import tabulate_merged_levels
from l1forms.modeling.prediction import PredictionScale, Predictor
from l1forms.modeling.summary import (
    format_certificate,
    format_coefficients,
    format_objective,
    format_support,
    make_term_suffixes,
)
from l1forms.optimality.certificate import Certificate
from l1forms.optimality.optimum import Optimum
from l1forms.optimality.pipeline import Solution
from l1forms.problem.problem import Hyperparameters
from l1forms.utils.arrays import make_readonly
from l1forms.utils.progress import show_progress
from l1forms.utils.report import Report
from l1forms.utils.table import Table, render_html
from l1forms.utils.typing import Array, ArrayLike, TableLike

if TYPE_CHECKING:
    from l1forms.plot.graphs import NodePositions
    from l1forms.plot.style import Axes, Figure

type PlotKind = Literal["coefficients", "effects", "signal", "graph"]


@dataclass(frozen=True, eq=False, repr=False)
class TermFit(Report):
    """The result for one penalty term P: an entry of `Fit.terms`.

    Examples
    --------
    >>> lf.lasso(None, [4, 2], loss="rss").solve(radius=1).terms[0]
    TermFit(norm=1, radius=1, lam=6, binding=True)
    """

    canonical: CanonicalModel
    optimum: Optimum
    index: int
    user_lam: float | None  # None for a constrained term

    _exported_attributes = (
        "lam",
        "radius",
        "norm",
        "lam_interval",
        "radius_interval",
        "binding",
        "dual_value",
        "zero",
    )
    _optional_attributes = ("zero",)

    @property
    def bounded(self) -> bool:
        """Whether the term is constrained by a radius, and not penalized."""
        return self.optimum.hyperparameters.radius[self.index] is not None

    @cached_property
    def norm(self) -> float:
        """The value P(b) at the solution."""
        return self.optimum.compute_norm(self.index)

    @property
    def radius(self) -> float:
        """The radius of a constrained term, or the `norm` of a penalized one."""
        radius = self.optimum.hyperparameters.radius[self.index]
        return self.norm if radius is None else radius

    @property
    def lam(self) -> float:
        """The lam of a penalized term, or the minimum Lagrange multiplier of a constrained one."""
        if self.user_lam is not None:
            return self.user_lam
        return self.optimum.get_lam(self.index) * self.canonical.loss_unit

    @cached_property
    @show_progress("Finding the multipliers", None)
    def lam_interval(self) -> tuple[float, float]:
        """The minimum and maximum Lagrange multiplier of the constraint P(b) <= `radius`."""
        endpoints = self.optimum.compute_lam_interval(self.index)
        canonical_lam = self.optimum.get_lam(self.index)
        lower, upper = (
            self.lam if endpoint == canonical_lam else float(endpoint * self.canonical.loss_unit)
            for endpoint in endpoints
        )
        return lower, upper

    @cached_property
    @show_progress("Finding the radii", None)
    def radius_interval(self) -> tuple[float, float]:
        """The minimum and maximum of P(b) over the minimizers at `lam`. At lam = 0, both are `norm`."""
        return self.optimum.compute_radius_interval(self.index)

    @property
    def binding(self) -> bool:
        """Whether the term is constrained, with lam > 0."""
        return self.bounded and self.lam > 0

    @cached_property
    def zero(self) -> Array:
        """A mask of the penalized rows of D b, or groups, that are exactly zero."""
        penalty = self.canonical.convex_problem.penalties[self.index]
        zero_mask = self.optimum.find_zero_groups(self.index)
        if penalty.penalized_mask is not None:
            zero_mask = scatter_values(zero_mask, penalty.penalized_mask, len(penalty.penalized_mask))
        return make_readonly(zero_mask)

    @property
    def dual_value(self) -> float | None:
        """CVXPY's dual variable before refinement. None for a penalized term, or if CVXPY did not run."""
        values = self.optimum.dual_values
        value = None if values is None else values[self.index]
        return None if value is None else float(value * self.canonical.loss_unit)

    def _build_sections(self) -> list[str]:
        return [
            f"TermFit(norm={self.norm:g}, radius={self.radius:g}, lam={self.lam:g}, binding={self.binding})"
        ]


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Report):
    """The certified solution of a model, from `Model.solve` or `Path.at`.

    A fit is immutable, and prints as a summary. `lam`, `radius`, `norm`, `lam_interval` and `dual_value`
    require a model with one term. With several, read them from `terms[k]`.

    Examples
    --------
    >>> fit = lf.lasso(None, [4, 2], loss="rss").solve(radius=1)
    >>> fit.coef.round(6), round(fit.lam, 6), round(fit.loss, 6)
    (array([1., 0.]), 6.0, 13.0)
    """

    canonical: CanonicalModel
    optimum: Optimum
    user_parameters: Hyperparameters  # in the user's units

    _exported_attributes = (
        "names",
        "coef",
        "intercept",
        "fitted",
        "loss",
        "objective",
        "df",
        "unique",
        "solver",
        "exact",
    )
    _optional_attributes = ("fitted", "df", "unique")

    @property
    def solution(self) -> Solution:
        """The canonical solution on the face of D b, for the features that need a face."""
        return self.optimum.get_face_solution()

    @property
    def exact(self) -> bool:
        """Whether the KKT conditions hold to rounding error, so that zeros, ties and lam are exact."""
        return self.optimum.is_exact

    @cached_property
    def coef(self) -> Array:
        """The coefficients b, in the units of X and the order of `names`."""
        coef = self.canonical.columns.to_user(self.optimum.coef)
        return make_readonly(coef + 0.0)  # adding 0.0 converts -0.0 to 0.0

    @cached_property
    def intercept(self) -> float:
        """The intercept, or 0 if the model has none."""
        return self.canonical.convex_problem.design.compute_intercept(self.optimum.center, self.optimum.coef)

    @cached_property
    def fitted(self) -> Array:
        """The fitted value of each row on the scale of y, such as a probability. An image keeps its shape."""
        return make_readonly(self.canonical.convex_problem.loss.apply_inverse_link(self.linear_predictor))

    @cached_property
    def linear_predictor(self) -> Array:
        """offset + intercept + X coef for each row. It equals `fitted` unless the loss has a link."""
        columns = self.canonical.columns
        offset = self.canonical.offset
        values = columns.add_origin(self.canonical.convex_problem.quadratic.compute_fitted(self.optimum.coef))
        if columns.aggregated_rows is not None:
            values = columns.expand_coefficients(values)
        values = values + self.optimum.center + (0.0 if offset is None else offset)
        return make_readonly(values.reshape(columns.axis.shape) if columns.axis else values)

    @cached_property
    def loss(self) -> float:
        """The value of the loss, on the model's loss scale."""
        total = self.optimum.compute_loss() + self.canonical.columns.rss_constant / 2
        return float(self.canonical.loss_unit * total)

    @property
    def deviance(self) -> float:
        """The weighted sum of the unit deviances, with dispersion 1. For the squared loss this is RSS."""
        row_loss = self.canonical.convex_problem.loss
        if not row_loss.has_likelihood:
            raise InputError(f"loss={row_loss!r} is not a likelihood, so it has no deviance. Read fit.loss.")
        return 2 * self.loss / self.canonical.loss_unit

    @property
    def classes(self) -> tuple[Any, Any] | None:
        """The two labels of a logistic y, or None if y was numeric. `fitted` is the second's probability."""
        return self.canonical.convex_problem.loss.classes

    @property
    def objective(self) -> float:
        """The loss plus lam P(b) for each penalized term."""
        return self.loss + sum(term.lam * term.norm for term in self.terms if not term.bounded)

    @cached_property
    def terms(self) -> tuple[TermFit, ...]:
        """The result for each term of the model."""
        return tuple(
            TermFit(self.canonical, self.optimum, term_index, lam)
            for term_index, lam in enumerate(self.user_parameters.lam)
        )

    @property
    def solver(self) -> str:
        """The name of the solver that found the active set."""
        return self.optimum.solver

    @property
    def certificate(self) -> Certificate:
        """The residuals of the KKT conditions."""
        return self.optimum.certificate

    def _get_single_term(self, attribute: str) -> TermFit:
        if len(self.terms) != 1:
            hint = f"Read fit.terms[k].{attribute}." if self.terms else "Least squares has none."
            raise InputError(
                f"fit.{attribute} needs exactly one term, and the model has {len(self.terms)}. {hint}"
            )
        return self.terms[0]

    @property
    def lam(self) -> float:
        """The lam of a penalized term, or the minimum Lagrange multiplier of a constrained one."""
        return self._get_single_term("lam").lam

    @property
    def radius(self) -> float:
        """The radius of a constrained term, or the `norm` of a penalized one."""
        return self._get_single_term("radius").radius

    @property
    def norm(self) -> float:
        """The value P(b) of the term at the solution."""
        return self._get_single_term("norm").norm

    @property
    def lam_interval(self) -> tuple[float, float]:
        """The minimum and maximum Lagrange multiplier of the constraint P(b) <= `radius`."""
        return self._get_single_term("lam_interval").lam_interval

    @property
    def radius_interval(self) -> tuple[float, float]:
        """The minimum and maximum of P(b) over the minimizers at `lam`. At lam = 0, both are `norm`."""
        return self._get_single_term("radius_interval").radius_interval

    @property
    def dual_value(self) -> float | None:
        """CVXPY's dual variable before refinement. None for a penalized term, or if CVXPY did not run."""
        return self._get_single_term("dual_value").dual_value

    @property
    def names(self) -> tuple[str, ...]:
        """The name of each coefficient."""
        return self.canonical.columns.names

    @cached_property
    @show_progress("Counting degrees of freedom", None)
    def df(self) -> float:
        """The degrees of freedom: the divergence of the fitted values, excluding the intercept."""
        return self.optimum.compute_df()

    @cached_property
    @show_progress("Testing uniqueness", None)
    def unique(self) -> bool:
        """Whether `coef` is the only minimizer."""
        return self.optimum.is_unique()

    def get_value(self, variable: Any) -> Array | float:
        """Return the value of a variable in a fit of `from_cvxpy`.

        Parameters
        ----------
        variable : cvxpy.Variable or cvxpy.Expression
            A variable of the problem, or an expression of its variables.

        Returns
        -------
        ndarray or float
            A new array with the shape of `variable`, or a float for a scalar.

        Examples
        --------
        >>> import cvxpy as cp
        >>> x = cp.Variable(2)
        >>> lf.from_cvxpy(cp.sum_squares(x - [4, 2]), cp.norm1(x)).solve(radius=1).get_value(x)
        array([1., 0.])
        """
        from l1forms.problem.expression_problem import ExpressionProblem  # loads CVXPY

        problem = self.canonical.convex_problem
        if not isinstance(problem, ExpressionProblem):
            raise InputError("get_value requires a fit of from_cvxpy. Read fit.coef and fit.intercept.")
        return problem.evaluate_expression(variable, self.coef)

    @show_progress("Finding the ranges", None)
    def coef_ranges(self) -> Array:
        """Compute the range of each coefficient over the set of minimizers.

        Returns
        -------
        ndarray of shape (p, 2)
            The minimum and maximum of each coefficient. They are equal if the fit is `unique`.

        Examples
        --------
        >>> fit = lf.lasso([[1, 1]], [4], intercept=False).solve(radius=3)
        >>> fit.coef_ranges().round(4) + 0.0
        array([[0., 3.],
               [0., 3.]])
        """
        minimizers = self.optimum.build_solution_set()
        if minimizers is None:
            return np.column_stack([self.coef, self.coef])
        endpoints = minimizers.compute_ranges()
        return np.column_stack([self.canonical.columns.to_user(endpoint) for endpoint in endpoints]) + 0.0

    @show_progress("Listing the merged coefficients", None)
    def merged(self) -> Table:
        """Tabulate the sets of coefficients that are fused, from the rows of D b that are exactly zero.

        Returns
        -------
        Table
            One row per set of factor levels, run of a chain, region of a graph or piece of a trend.

        Examples
        --------
        >>> fit = lf.generalized_lasso(None, [1, 1, 5, 5], lf.chain()).solve(radius=2)
        >>> [(row["first"], row["last"]) for row in fit.merged().to_dicts()]
        [(0, 1), (2, 3)]
        """
        return tabulate_merged_levels(self.canonical, self.optimum)

    @show_progress("Tabulating the levels", None)
    def to_table(self, reference: ReferenceLike | None = None, *, include_intercept: bool = False) -> Table:
        """Tabulate each level of a factor, and each other coefficient, in the order of `names`.

        Parameters
        ----------
        reference : mapping, optional
            A level for some of the factors. Its coefficient is subtracted from those of its factor and added
            to the intercept, which changes no prediction. By default the coefficients are `coef`.
        include_intercept : bool, default False
            Whether the first row is the intercept. The table's note always states it.

        Returns
        -------
        Table
            The columns are factor, level, group (equal for merged levels), coef and weight (the level's
            total `sample_weight`). A log link adds relativity, exp(coef), and with an offset also exposure,
            the level's total of `sample_weight` * exp(offset).

        Examples
        --------
        >>> fit = lf.ols({"zone": ["a", "b", "b"]}, [1, 4, 6]).solve()
        >>> table = fit.to_table(reference={"zone": "b"})
        >>> table["coef"].round(6), table["weight"]
        (array([-4.,  0.]), array([1., 2.]))
        """
        return tabulate_levels(self.canonical, self.optimum, reference, include_intercept)

    def plot(
        self,
        kind: PlotKind | None = None,
        *,
        positions: NodePositions | None = None,
        reference: ReferenceLike | None = None,
        ax: Axes | Sequence[Axes] | None = None,
    ) -> Figure:
        """Plot the coefficients, the effects of each factor, the signal or image, or the graph.

        Parameters
        ----------
        kind : {"coefficients", "effects", "signal", "graph"}, optional
            By default "graph" with `positions`, and otherwise the first that applies of "effects" (the model
            has a factor), "graph" (D has a `graph`), "signal" (X is None) and "coefficients".
        positions : array_like, mapping or data frame, optional
            The (x, y) of each node of a graph, in order or by name. By default a layout is computed.
        reference : mapping, optional
            The reference levels of the effects, as in `to_table`.
        ax : matplotlib.axes.Axes or a sequence of them, optional
            One Axes for each panel. By default a new figure is created.

        Returns
        -------
        matplotlib.figure.Figure

        Examples
        --------
        >>> figure = lf.lasso({"zone": ["a", "b", "b"]}, [1, 4, 6]).solve(lam=0.1).plot()
        >>> figure.axes[0].get_title("left")
        'zone'
        """
        from l1forms.plot.fits import plot_fit

        return plot_fit(self, kind, positions, reference, ax)

    @show_progress("Refitting", None)
    def refit(self) -> Fit:
        """Minimize the loss on the face: zero and fused coefficients stay so, with no shrinkage.

        Returns
        -------
        Fit
            A fit with no terms.

        Examples
        --------
        >>> lf.lasso(None, [4, 2]).solve(radius=1).refit().coef.round(6)
        array([4., 0.])
        """
        problem, optimum = self.optimum.refit_on_face()
        return Fit(replace(self.canonical, convex_problem=problem), optimum, Hyperparameters((), ()))

    def predict(
        self,
        X: TableLike,
        offset: ArrayLike | None = None,
        *,
        scale: PredictionScale = "response",
        unseen: UnseenPolicy = "error",
    ) -> Array:
        """Predict the response of new rows, from the linear predictor intercept + X coef + offset.

        Parameters
        ----------
        X : array_like, sparse matrix or data frame
            The new rows. The columns of a data frame are matched by name. For a signal, the positions at
            which to interpolate, or the nodes of its graph.
        offset : float or array_like, optional
            The offset of the new rows. Required if the model has an offset.
        scale : {"response", "link"}, default "response"
            "response" gives the mean of y, and "link" the linear predictor. They differ only for the
            logistic, Poisson, gamma and Tweedie losses.
        unseen : {"error", "nearest", "reference"}, default "error"
            What replaces a level that is not in the training data: the nearest level, by value or in the
            order of an ordered factor, or the factor's first level.

        Returns
        -------
        ndarray
            One value per row.

        Examples
        --------
        >>> lf.ols([[0], [1], [2]], [1, 3, 5]).solve().predict([[10]]).round(6)
        array([21.])
        """
        canonical = self.canonical
        has_offset = canonical.offset is not None
        predictor = Predictor(
            canonical.columns, self.coef, self.intercept, canonical.convex_problem.loss, has_offset
        )
        return predictor.predict(X, offset, scale, unseen)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as JSON for `load_fit`, with no training rows and no code.

        Parameters
        ----------
        path : str or path-like
            The file. An existing one is replaced atomically.

        Examples
        --------
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     lf.lasso(None, [4, 2]).solve(radius=1).save(f"{directory}/fit.json")
        ...     lf.load_fit(f"{directory}/fit.json").coef.round(6)
        array([1., 0.])
        """
        from l1forms.io.saved_fit.storage import save_fit

        save_fit(self, path)

    def _collect_json_fields(self) -> dict[str, Any]:
        fields = {}
        if len(self.terms) == 1:
            fields = self._get_attributes(
                ["lam", "radius", "norm", "lam_interval", "radius_interval", "dual_value"]
            )
        certificate = self.certificate
        residuals = {"ok": certificate.ok, "residual": certificate.residual, **asdict(certificate)}
        return fields | super()._collect_json_fields() | {"certificate": residuals, "terms": self.terms}

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the cached arrays, which would be writable after unpickling."""
        return Fit, (self.canonical, self.optimum, self.user_parameters)

    def _build_sections(self) -> list[str]:
        problem = self.canonical.convex_problem
        suffixes = make_term_suffixes(len(self.terms))
        intercept = self.intercept if problem.design.has_intercept else None
        lines = [format_objective(self.canonical, [term.bounded for term in self.terms])]
        lines += map(_format_term_parameters, self.terms, suffixes)
        lines.append(f"loss = {self.loss:.6g}, objective = {self.objective:.6g}")
        for term, penalty, suffix in zip(self.terms, problem.penalties, suffixes):
            with suppress(InputError):  # the fit has no exact zeros
                lines += format_support(penalty, term.zero, suffix)
        lines += format_coefficients(self.coef, intercept, self.canonical.columns)
        lines.append(format_certificate(self.optimum))
        return lines

    def _repr_html_(self) -> str:
        """Use preformatted text, which keeps the coefficients aligned."""
        body = "\n".join(map(render_html, self._build_sections()))
        return f'<pre class="tex2jax_ignore mathjax_ignore">{body}</pre>'


def _format_term_parameters(term: TermFit, suffix: str) -> str:
    """Return the summary line with the lam and the radius of `term`."""
    lam_text = f"lam{suffix} = {term.lam:.6g}"
    radius_text = f"radius t{suffix} = {term.radius:.6g}"
    if not term.bounded:
        return f"{lam_text}, which matches {radius_text}"
    if term.radius == 0 and term.lam < np.inf:
        lam_text += " or more"
    if term.dual_value is not None:
        lam_text += f" (solver's dual {term.dual_value:.6g})"
    status = "the bound binds" if term.binding else f"the bound does not bind (norm {term.norm:.6g})"
    return f"{radius_text}, {lam_text}: {status}"
