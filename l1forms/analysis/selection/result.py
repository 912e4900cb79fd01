"""The result of a cross-validation: the error at each grid point, and the fits that the rules select."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from l1forms.analysis.selection.fold_errors import iter_grid_optima
from l1forms.analysis.selection.grids import Grid, GridParameter
from l1forms.analysis.selection.lam_ranges import compute_optional_df
from l1forms.analysis.selection.splits import Split, get_row_data
from l1forms.analysis.selection.statistics import (
    SCORE_TIE_TOLERANCE,
    compute_pearson_statistic,
    compute_standard_error,
    find_first_minimum,
)
from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.fit import Fit
from l1forms.optimality.newton.separation import SeparationError
from l1forms.problem.problem import Hyperparameters, Problem
from l1forms.utils.arrays import make_readonly
from l1forms.utils.progress import show_progress
from l1forms.utils.report import Report
from l1forms.utils.selection_rules import CRITERION_RULES, ERROR_RULES, RULES
from l1forms.utils.table import Table
from l1forms.utils.typing import Array

if TYPE_CHECKING:
    import matplotlib.axes

type Axes = matplotlib.axes.Axes  # evaluated lazily, so that matplotlib is not imported

DF_TIE_TOLERANCE = 1e-9
MIN_RESIDUAL_DF = 10  # for an estimate of the dispersion from the unpenalized fit


class _FitStatistics(NamedTuple):
    """The fit on all rows at one grid point. `df` is NaN if the route defines none."""

    lam: list[float]
    radius: list[float]
    df: float
    deviance: float  # twice the canonical loss, which is RSS for the squared loss


@dataclass(frozen=True, eq=False, repr=False)
class CrossValidation(Report):
    """The result of `cross_validate`. Arrays run over the grid, from the simplest model to the most complex.

    Attributes that need the fits on all rows (`df`, `aic`, `bic`, `lam`, `radius`) are computed on first use.

    Attributes
    ----------
    splits : tuple of (train, test)
        The row numbers of each fold.
    fold_errors : ndarray of shape (folds, grid points)
        The error on each fold's held-out rows. It is inf at a point where the fold has no certified fit.
    scoring : str
        The name of that error, such as "mean deviance".
    regularized_fold_count : int
        The number of folds that had no fit at any point, and were solved with a weak ridge term.
    omitted_fold_count : int
        The number of folds that had no fit with that term either. They are not in `splits`.

    Examples
    --------
    >>> signal = np.repeat([0.0, 4.0], 6)
    >>> cv = lf.cross_validate(lf.generalized_lasso(None, signal, lf.chain()), cv=3, grid=[100.0, 0.01])
    >>> cv.df.tolist()
    [1, 2]
    """

    canonical: CanonicalModel
    parameter_grid: Grid
    splits: tuple[Split, ...]
    fold_errors: Array
    solver: str
    scoring: str
    has_default_scoring: bool
    regularized_fold_count: int
    omitted_fold_count: int

    _exported_attributes = (
        *("over", "grid", "shape", "lam", "radius", "scoring", "error", "se", "fold_errors", "fold_weights"),
        *("regularized_fold_count", "omitted_fold_count"),
    )

    @property
    def over(self) -> GridParameter:
        """The hyperparameter of the grid: "lam" or "radius"."""
        return self.parameter_grid.over

    @property
    def axes(self) -> tuple[Array, ...]:
        """The grid values of each term."""
        return self.parameter_grid.axes

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of grid values of each term. The last term varies fastest."""
        return self.parameter_grid.shape

    @cached_property
    def grid(self) -> Array:
        """The value of `over` at each point: a number for one term, and a row for several."""
        return self._stack_term_values([getattr(point, self.over) for point in self.parameter_grid.points])

    @cached_property
    def fold_weights(self) -> Array:
        """The total row weight that each fold holds out."""
        weights = get_row_data(self.canonical).weights
        return make_readonly(np.array([weights[test].sum() for _, test in self.splits]))

    @cached_property
    def error(self) -> Array:
        """The mean of `fold_errors`, weighted by `fold_weights`."""
        return make_readonly(np.average(self.fold_errors, axis=0, weights=self.fold_weights))

    @cached_property
    def se(self) -> Array:
        """The standard error of `error`, or NaN for one fold."""
        return make_readonly(compute_standard_error(self.fold_errors, self.fold_weights))

    @cached_property
    def lam(self) -> Array:
        """The lam of the fit on all rows at each point."""
        if self.over == "lam":
            return self.grid
        return self._stack_term_values([statistics.lam for statistics in self._compute_statistics()])

    @cached_property
    def radius(self) -> Array:
        """The radius of the fit on all rows at each point."""
        if self.over == "radius":
            return self.grid
        return self._stack_term_values([statistics.radius for statistics in self._compute_statistics()])

    @cached_property
    def df(self) -> Array:
        """The degrees of freedom of the fit on all rows at each point, without the intercept."""
        if not self._has_df:
            raise InputError("df is not defined for this model's loss and terms. Read radius or lam.")
        return make_readonly(np.array([statistics.df for statistics in self._compute_statistics()]))

    @cached_property
    def noise(self) -> float:
        """The dispersion: 1 for the logistic and Poisson losses, and the variance for the squared loss.

        It is Pearson's chi² / (rows - d), of the unpenalized fit or, with too few rows, of `best`.
        """
        self._validate_likelihood("noise")
        problem = self.canonical.convex_problem
        if problem.loss.has_unit_dispersion:
            return 1.0
        design = problem.design
        fit = None
        if self._observed_count - design.p - design.has_intercept >= MIN_RESIDUAL_DF:
            with suppress(SeparationError):  # the loss does not attain its infimum
                fit = self._solve_on_all_rows(Hyperparameters.make_unpenalized(len(self.axes)))
        fit = fit or self.best
        residual_df = self._observed_count - fit.df - design.has_intercept
        if residual_df >= 1:
            return compute_pearson_statistic(fit) / residual_df
        min_deviance = self.error.min() if self.has_default_scoring else np.nan
        return float(min_deviance * design.weight_sum / self._observed_count)

    @cached_property
    def aic(self) -> Array:
        """The AIC, as (deviance + 2 `noise` d) / n, where d is `df` plus 1 for an intercept."""
        return self._compute_information_criterion("aic", 2.0)

    @property
    def cp(self) -> Array:
        """Mallows's Cp, (RSS + 2 sigma² d) / n. It is the same array as `aic`."""
        return self.aic

    @cached_property
    def bic(self) -> Array:
        """The BIC, as (deviance + log(rows) `noise` d) / n, where d is `df` plus 1 for an intercept."""
        return self._compute_information_criterion("bic", np.log(self._observed_count))

    @property
    def best(self) -> Fit:
        """The fit with the minimum error: `fit("min")`."""
        return self.fit("min")

    @property
    def best_1se(self) -> Fit:
        """The simplest fit within one standard error of the minimum: `fit("1se")`."""
        return self.fit("1se")

    def index(self, rule: str = "min") -> int:
        """Return the index of the grid point that `rule` selects.

        Parameters
        ----------
        rule : {"min", "1se", "1se-paired", "cp", "aic", "bic"}, default "min"
            "min" minimizes `error`, and the last three minimize the array of that name. "1se" selects the
            simplest model whose error is within one standard error of the minimum. "1se-paired" uses instead
            the standard error of each point's difference from the best, fold by fold.

        Returns
        -------
        int
            An index into `grid`, `error` and the other arrays.

        Examples
        --------
        >>> X = np.arange(10.0)[:, None]
        >>> lf.cross_validate(lf.lasso(X, X[:, 0]), grid=[5.0, 0.5]).index("min")
        1
        """
        validate_rule(rule)
        if rule == "min" or rule in CRITERION_RULES:
            scores = self.error if rule == "min" else getattr(self, rule)
            if not np.isfinite(scores).any():
                raise InputError(
                    f"rule is {rule!r}, but no grid point has a finite score. Give another rule or grid."
                )
            return find_first_minimum(scores)
        if len(self.splits) < 2:
            raise InputError('One fold gives no standard error. Use rule="min", or more folds.')
        best_index = self.index()
        margin = self.se[best_index]
        if rule == "1se-paired":
            margin = compute_standard_error(
                self.fold_errors - self.fold_errors[:, [best_index]], self.fold_weights
            )
        max_error = self.error[best_index] + margin
        eligible = np.flatnonzero(self.error <= max_error + SCORE_TIE_TOLERANCE * np.abs(max_error))
        if len(self.axes) == 1 or len(eligible) == 1:
            return int(eligible[0])
        # With several terms the grid's order does not rank the models by complexity.
        statistics = self._compute_statistics(eligible)
        df = np.array([entry.df for entry in statistics])
        deviance = np.array([entry.deviance for entry in statistics])
        is_simplest = (
            deviance == np.nanmax(deviance) if np.isnan(df).any() else df <= df.min() + DF_TIE_TOLERANCE
        )
        eligible = eligible[is_simplest]
        return int(eligible[find_first_minimum(self.error[eligible])])

    def fit(self, rule: str = "min") -> Fit:
        """Return the certified fit on all rows at the grid point that `rule` selects.

        Parameters
        ----------
        rule : {"min", "1se", "1se-paired", "cp", "aic", "bic"}, default "min"
            As for `index`.

        Returns
        -------
        Fit

        Examples
        --------
        >>> X = np.arange(10.0)[:, None]
        >>> lf.cross_validate(lf.lasso(X, X[:, 0]), grid=[5.0, 0.5]).fit("bic").lam
        0.5
        """
        return self._get_fit(self.index(rule))

    def table(self) -> Table:
        """Return a row for each grid point.

        Returns
        -------
        Table
            With several terms, the columns for lam and the radius are numbered from 1. A model without
            degrees of freedom, or without a likelihood, lacks the columns that need them.

        Examples
        --------
        >>> X = np.arange(10.0)[:, None]
        >>> lf.cross_validate(lf.lasso(X, X[:, 0]), grid=3).table().columns
        ('lam', 'radius', 'df', 'error', 'se', 'cp', 'bic')
        """
        columns = self._build_columns(self._compute_statistics(), slice(None))
        return Table(columns | self._get_attributes(self._criterion_names))

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the error with its standard error, and mark the selected points.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. By default, those of a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Examples
        --------
        >>> from matplotlib.figure import Figure
        >>> X = np.arange(10.0)[:, None]
        >>> ax = Figure().subplots()
        >>> lf.cross_validate(lf.lasso(X, X[:, 0]), grid=3).plot(ax) is ax
        True
        """
        from l1forms.plot import cross_validation

        return cross_validation(self, ax=ax)

    def format_title(self, is_shared: bool = False) -> str:
        """Return the name of the error and the number of folds, for the title of a table."""
        folds = "1 fold" if len(self.splits) == 1 else f"{len(self.splits)} folds"
        label = self.scoring[0].upper() + self.scoring[1:] if " " in self.scoring else self.scoring
        return f"{label} on {'the same ' if is_shared else ''}{folds}"

    def list_fold_notes(self) -> list[str]:
        """Return a sentence for each way in which folds were not solved as given."""
        notes = []
        if self.regularized_fold_count:
            notes.append(
                f"Folds solved with a weak ridge term, because an unpenalized direction separates their "
                f"training rows: {self.regularized_fold_count}."
            )
        if self.omitted_fold_count:
            notes.append(
                f"Folds omitted, because their training rows have no fit: {self.omitted_fold_count}."
            )
        if infinite_count := np.count_nonzero(np.isinf(self.error)):
            notes.append(
                f"Grid points at which a fold has no certified fit or an infinite error: {infinite_count}."
            )
        return notes

    @cached_property
    def _fit_cache(self) -> dict[int, Fit]:
        return {}

    @cached_property
    def _statistics_cache(self) -> dict[int, _FitStatistics]:
        return {}

    @cached_property
    def _observed_count(self) -> int:
        """The number of rows of positive weight."""
        return int(np.count_nonzero(get_row_data(self.canonical).weights))

    @cached_property
    def _has_df(self) -> bool:
        if isinstance(self.canonical.convex_problem, Problem):
            return True
        return compute_optional_df(self.best.optimum) is not None

    @property
    def _criterion_names(self) -> tuple[str, ...]:
        """The information criteria of this model, each under its usual name."""
        problem = self.canonical.convex_problem
        if not (problem.loss.has_likelihood and self._has_df):
            return ()
        return ("cp" if problem.y is None else "aic", "bic")

    def _validate_likelihood(self, name: str) -> None:
        if not self._criterion_names:
            raise InputError(
                f"{name} requires a likelihood and degrees of freedom, which this model does not "
                f"define. Use one of the rules {', '.join(map(repr, ERROR_RULES))}."
            )

    def _get_fit(self, index: int) -> Fit:
        if index not in self._fit_cache:
            self._fit_cache[index] = self._solve_on_all_rows(self.parameter_grid.points[index])
        return self._fit_cache[index]

    @show_progress("Fitting all rows", None)
    def _solve_on_all_rows(self, user_parameters: Hyperparameters) -> Fit:
        canonical = self.canonical
        (optimum,) = iter_grid_optima(canonical, [canonical.to_canonical(user_parameters)], self.solver)
        if isinstance(optimum, Exception):
            raise optimum
        return Fit(canonical, optimum, user_parameters)

    @show_progress("Fitting all rows", None)
    def _compute_statistics(self, indices: Iterable[int] | None = None) -> list[_FitStatistics]:
        """Return the statistics at these grid points, or at all. Each point is solved once."""
        canonical = self.canonical
        cache = self._statistics_cache
        points = self.parameter_grid.points
        indices = range(len(points)) if indices is None else list(indices)
        if missing := [index for index in indices if index not in cache]:
            optima = iter_grid_optima(
                canonical, [canonical.to_canonical(points[i]) for i in missing], self.solver
            )
            for index, optimum in zip(missing, optima):
                if isinstance(optimum, Exception):
                    cache[index] = _describe_missing_fit(points[index])
                else:
                    cache[index] = _describe_fit(Fit(canonical, optimum, points[index]))
        return [cache[index] for index in indices]

    def _stack_term_values(self, rows: Sequence[Sequence[float]]) -> Array:
        values = np.array(rows, float)
        return make_readonly(values[:, 0] if len(self.axes) == 1 else values)

    def _compute_information_criterion(self, name: str, df_weight: float) -> Array:
        self._validate_likelihood(name)
        design = self.canonical.convex_problem.design
        deviance = np.array([statistics.deviance for statistics in self._compute_statistics()])
        optimism = df_weight * self.noise * (self.df + design.has_intercept)
        return make_readonly((deviance + optimism) / design.weight_sum)

    def _build_columns(self, statistics: Sequence[_FitStatistics], indices: Any) -> dict[str, Array]:
        """Return the columns of the table at the grid points `indices`, which have these `statistics`."""
        term_count = len(self.axes)
        columns = {}
        for name in "lam", "radius":
            values = np.array([getattr(entry, name) for entry in statistics])
            for number, term_values in enumerate(values.T, 1):
                columns[f"{name}{number}" if term_count > 1 else name] = term_values
        if self._has_df:
            columns["df"] = np.array([entry.df for entry in statistics])
        return columns | {"error": self.error[indices], "se": self.se[indices]}

    def _list_error_rules(self) -> Sequence[str]:
        return ERROR_RULES if len(self.splits) > 1 else ["min"]

    def _is_at_grid_end(self, index: int) -> bool:
        """Return whether grid point `index` has the last value of an axis that could be extended."""
        axis_indices = np.unravel_index(index, self.shape) if self.axes else ()
        return any(
            len(axis) > 1 and i == len(axis) - 1 and axis[i] > 0 for i, axis in zip(axis_indices, self.axes)
        )

    def _build_sections(self) -> list[Table]:
        """Show the rules that need no fit on all rows but their own."""
        rules = self._list_error_rules()
        indices = [self.index(rule) for rule in rules]
        columns = self._build_columns([_describe_fit(self._get_fit(index)) for index in indices], indices)
        title = self.format_title()
        if self.axes:
            title += f", at {' x '.join(map(str, self.shape))} values of {self.over}"
        notes = self.list_fold_notes()
        if self._is_at_grid_end(indices[0]):
            notes.append(
                "The minimum error is at the least penalized end of the grid: a wider grid may do better."
            )
        if self._criterion_names:
            notes.append(
                f"Further rules, which fit all rows at every point: {', '.join(self._criterion_names)}."
            )
        return [Table({"rule": list(rules)} | columns, title=title, note=" ".join(notes))]

    def _collect_json_fields(self) -> dict[str, Any]:
        table = self.table()
        criterion_names = [name for name in self._criterion_names if np.isfinite(getattr(self, name)).any()]
        indices = {rule: self.index(rule) for rule in (*self._list_error_rules(), *criterion_names)}
        chosen = {rule: {"index": index} | table[index] for rule, index in indices.items()}
        fields = super()._collect_json_fields()
        if self._has_df:
            fields["df"] = self.df
        if self._criterion_names:
            fields |= self._get_attributes([*self._criterion_names, "noise"])
        return fields | {"chosen": chosen, "best": self.best.to_dict()}


def validate_rule(rule: object) -> None:
    if not isinstance(rule, str) or rule not in RULES:
        raise InputError(f"rule is {rule!r:.60}. Choose one of {', '.join(map(repr, RULES))}.")


def _describe_fit(fit: Fit) -> _FitStatistics:
    df = compute_optional_df(fit.optimum)
    return _FitStatistics(
        lam=[term.lam for term in fit.terms],
        radius=[term.radius for term in fit.terms],
        df=np.nan if df is None else df,
        deviance=2 * fit.loss / fit.canonical.loss_unit,
    )


def _describe_missing_fit(point: Hyperparameters) -> _FitStatistics:
    """Return NaN for each value that the grid point does not give."""
    lam, radius = ([np.nan if value is None else value for value in values] for values in point)
    return _FitStatistics(lam, radius, df=np.nan, deviance=np.nan)
