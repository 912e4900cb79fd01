"""A ranking of several models by their cross-validation error on the same folds."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from l1forms.analysis.selection.cross_validation import cross_validate_models
from l1forms.analysis.selection.grids import GridParameter, GridSpec
from l1forms.analysis.selection.lam_ranges import compute_optional_df
from l1forms.analysis.selection.result import CrossValidation
from l1forms.analysis.selection.scoring import ScoringSpec
from l1forms.analysis.selection.splits import FoldSpec, RowData, build_splits, get_row_data
from l1forms.analysis.selection.statistics import compute_standard_error, find_first_minimum
from l1forms.errors import InputError
from l1forms.modeling.data.alignment import validate_alignment
from l1forms.modeling.model import Model
from l1forms.problem.losses import SquaredLoss
from l1forms.utils.arrays import EPS
from l1forms.utils.hints import suggest_name, validate_type
from l1forms.utils.report import Report
from l1forms.utils.table import Table
from l1forms.utils.typing import ArrayLike
from l1forms.utils.validation import format_value

WEIGHT_TOLERANCE = 1e-12  # relative, between the normalized row weights of two models
RESPONSE_TOLERANCE = 1e6 * EPS  # between their responses, relative to max |y|


def compare[Name: Hashable](
    models: Mapping[Name, Model],
    cv: FoldSpec = 5,
    grid: GridSpec | Mapping[Name, GridSpec] | None = None,
    n_jobs: int | None = 1,
    *,
    over: GridParameter = "lam",
    scoring: ScoringSpec = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    solver: str = "auto",
) -> Comparison:
    """Cross-validate several models on the same folds, and rank them by their minimum error.

    Parameters
    ----------
    models : dict of Model
        The models by name. They must have the same rows, response and row weights, and the same loss
        unless `scoring` is given.
    cv : int, array_like, scikit-learn splitter or iterable of (train, test), default 5
        As for `cross_validate`.
    grid : int, array_like or dict, optional
        As for `cross_validate`, or a dict of those by model name.
    n_jobs, over, scoring, groups, seed, solver
        As for `cross_validate`.

    Returns
    -------
    Comparison
        The ranking. Models with equal errors keep their order in `models`.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(30, 8))
    >>> y = X.sum(axis=1) + rng.normal(size=30)
    >>> models = {"lasso": lf.lasso(X, y), "chain": lf.generalized_lasso(X, y, lf.chain())}
    >>> lf.compare(models, grid=5).names
    ('chain', 'lasso')
    """
    if not isinstance(models, Mapping) or not models:
        raise InputError(f"models is {format_value(models)}. Give a nonempty dict, as {{name: model}}.")
    for name, model in models.items():
        validate_type(f"models[{name!r}]", model, Model)
    row_data = {name: get_row_data(model.canonical) for name, model in models.items()}
    first_name, *other_names = row_data
    for name in other_names:
        _validate_same_rows(first_name, row_data[first_name], name, row_data[name])
        if scoring is None or (isinstance(scoring, str) and scoring == "deviance"):
            _validate_same_loss(first_name, models[first_name], name, models[name])
    grids: Mapping[Name, Any] = grid if isinstance(grid, Mapping) else dict.fromkeys(models, grid)
    for name in grids:
        if name not in models:
            raise InputError(
                f"grid has the key {name!r}, which is not in models. {suggest_name(name, models)}"
            )
    row_index = validate_alignment(
        {f"models[{name!r}]": rows.row_index for name, rows in row_data.items()},
        hint="Build every model on the same rows, with the same index or with none.",
    )
    shared_rows = next(
        (rows for rows in row_data.values() if rows.positions is not None), row_data[first_name]
    )
    is_binary = any(rows.is_binary for rows in row_data.values())
    splits = build_splits(shared_rows._replace(row_index=row_index, is_binary=is_binary), cv, groups, seed)
    canonical_models = [model.canonical for model in models.values()]
    grid_specs = [grids.get(name) for name in models]
    unranked = dict(
        zip(
            models, cross_validate_models(canonical_models, grid_specs, splits, over, scoring, solver, n_jobs)
        )
    )
    ranked = {}
    while unranked:
        min_errors = np.array([result.error.min() for result in unranked.values()])
        name = list(unranked)[find_first_minimum(min_errors)]
        ranked[name] = unranked.pop(name)
    return Comparison(tuple(ranked), tuple(ranked.values()))


def _validate_same_loss(name: Hashable, model: Model, other_name: Hashable, other: Model) -> None:
    loss = model.canonical.convex_problem.loss
    other_loss = other.canonical.convex_problem.loss
    is_parameter_free = (
        isinstance(loss, SquaredLoss) or loss.is_binary
    )  # class labels may be spelled differently
    if type(loss) is not type(other_loss) or not (is_parameter_free or loss == other_loss):
        raise InputError(
            f"The models {name!r} and {other_name!r} have different losses, so their default errors are not "
            "comparable. Give one scoring for all, such as scoring='mse'."
        )


def _validate_same_rows(name: Hashable, rows: RowData, other_name: Hashable, other: RowData) -> None:
    if len(rows.y) != len(other.y):
        cause = f"have {len(rows.y)} and {len(other.y)} rows"
    elif not np.allclose(
        rows.weights / rows.weights.sum(), other.weights / other.weights.sum(), rtol=WEIGHT_TOLERANCE, atol=0
    ):
        cause = "differ in their row weights"
    elif np.abs(rows.y - other.y)[rows.weights > 0].max() > RESPONSE_TOLERANCE * np.abs(rows.y).max():
        cause = "differ in their response"
    else:
        return
    raise InputError(
        f"The models {name!r} and {other_name!r} {cause}, so their errors cannot be paired. "
        "Give them the same rows, in the same order."
    )


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Report):
    """The result of `compare`. Iteration yields the names, and `comparison[name]` is that model's result.

    Attributes
    ----------
    names : tuple
        The names of the models, in order of increasing error.
    results : tuple of CrossValidation
        Their results, in the same order.

    Examples
    --------
    >>> X = np.arange(10.0)[:, None]
    >>> ranking = lf.compare({"lasso": lf.lasso(X, X[:, 0]), "ols": lf.ols(X, X[:, 0])}, grid=3)
    >>> ranking.best, ranking["lasso"].shape
    ('ols', (3,))
    """

    names: tuple[Hashable, ...]
    results: tuple[CrossValidation, ...]

    _exported_attributes = ("names", "best")

    @property
    def best(self) -> Hashable:
        """The name of the model with the smallest error."""
        return self.names[0]

    def __getitem__(self, name: Hashable) -> CrossValidation:
        if name not in self.names:
            raise InputError(f"There is no model {name!r}. {suggest_name(name, self.names)}")
        return self.results[self.names.index(name)]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def table(self) -> Table:
        """Return a row for each model, at the grid point of its minimum error.

        Returns
        -------
        Table
            `excess` is the model's error minus that of the best model, and `paired_se` is the standard error
            of that difference over the folds. `df` is None for a fit that has no degrees of freedom.

        Examples
        --------
        >>> X = np.arange(10.0)[:, None]
        >>> lf.compare({"lasso": lf.lasso(X, X[:, 0])}, grid=3).table().columns
        ('model', 'lam', 'df', 'error', 'se', 'excess', 'paired_se')
        """
        over = self.results[0].over
        weights = self.results[0].fold_weights
        errors = np.column_stack([result.fold_errors[:, result.index()] for result in self.results])
        excess = errors - errors[:, :1]
        selected = [tuple(getattr(term, over) for term in result.best.terms) for result in self.results]
        columns = {
            "model": self.names,
            over: [values[0] if len(values) == 1 else values for values in selected],
            "df": [compute_optional_df(result.best.optimum) for result in self.results],
            "error": np.average(errors, axis=0, weights=weights),
            "se": compute_standard_error(errors, weights),
            "excess": np.average(excess, axis=0, weights=weights),
            "paired_se": compute_standard_error(excess, weights),
        }
        title = f"{self.results[0].format_title(is_shared=True)}, each model at its best {over}"
        notes = dict.fromkeys(note for result in self.results for note in result.list_fold_notes())
        return Table(columns, title=title, note=" ".join(notes))

    def _build_sections(self) -> list[Table]:
        return [self.table()]

    def _collect_json_fields(self) -> dict[str, Any]:
        results = dict(zip(self.names, self.results))
        return super()._collect_json_fields() | {"table": self.table(), "results": results}
