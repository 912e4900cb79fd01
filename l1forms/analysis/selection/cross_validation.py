"""Cross-validation: each fold is a model of its training rows, solved at every point of the grid."""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import batched, starmap
from numbers import Integral
from typing import Any

import numpy as np

from l1forms.analysis.selection.downdating import share_removed_rows
from l1forms.analysis.selection.fold_errors import FoldErrors, compute_fold_errors
from l1forms.analysis.selection.grids import GridParameter, GridSpec, build_grid
from l1forms.analysis.selection.result import CrossValidation
from l1forms.analysis.selection.ridge_folds import score_ridge_folds
from l1forms.analysis.selection.scoring import ScoringSpec, resolve_scoring
from l1forms.analysis.selection.splits import FoldSpec, Split, build_splits, get_row_data
from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.model import Model
from l1forms.solvers.registry import validate_solver_name
from l1forms.utils.arrays import make_readonly
from l1forms.utils.hints import validate_type
from l1forms.utils.progress import show_progress, track_progress
from l1forms.utils.typing import ArrayLike


def cross_validate(
    model: Model,
    cv: FoldSpec = 5,
    grid: GridSpec | None = None,
    n_jobs: int | None = 1,
    *,
    over: GridParameter = "lam",
    scoring: ScoringSpec = None,
    groups: ArrayLike | None = None,
    seed: int = 0,
    solver: str = "auto",
) -> CrossValidation:
    """Estimate the prediction error of `model` at each point of a grid.

    Each fold is fitted on its training rows. Its default error on the held-out rows T is::

        sum_{i in T} w_i e_i / sum_{i in T} w_i

    where e is the squared error, the deviance of a generalized linear model, or the value of any other loss.

    Parameters
    ----------
    model : Model
        The model to evaluate.
    cv : int, array_like, scikit-learn splitter or iterable of (train, test), default 5
        A number of folds shuffles the rows, within each class for the logistic loss, or interleaves the
        points of a signal. An array gives each row's fold label. Each `train` and `test` is an array of row
        numbers or a mask.
    grid : int or array_like, optional
        A number of points or their values. With several terms, one number for all, or a list with a number
        or values for each. The default is 50 points for one term, 10 each for two, and 5 each for more.
    n_jobs : int or None, default 1
        The number of folds that joblib runs in parallel; -1 uses all cores.
    over : {"lam", "radius"}, default "lam"
        The hyperparameter that is equal across the folds.
    scoring : str or callable, optional
        The error to minimize: "deviance", "mse", "mae", "misclassification", or a function of (y, prediction)
        that also takes `sample_weight` if the model has weights. A scikit-learn scorer, or its name, is
        negated.
    groups : array_like, optional
        A label for each row. Rows with the same label are in the same fold.
    seed : int, default 0
        The seed of the shuffle.
    solver : str, default "auto"
        As for `Model.solve`.

    Returns
    -------
    CrossValidation
        The errors, and the fits on all rows that the selection rules choose.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(40, 3))
    >>> y = 2 * X[:, 0] + rng.normal(size=40)
    >>> cv = lf.cross_validate(lf.lasso(X, y), cv=4, grid=[10.0, 1.0, 0.1])
    >>> cv.fold_errors.shape, cv.best.lam
    ((4, 3), 0.1)
    """
    validate_type("model", model, Model)
    splits = build_splits(get_row_data(model.canonical), cv, groups, seed)
    return cross_validate_models([model.canonical], [grid], splits, over, scoring, solver, n_jobs)[0]


@show_progress("Cross-validating", None)
def cross_validate_models(
    models: Sequence[CanonicalModel],
    grid_specs: Sequence[GridSpec | None],
    splits: Sequence[Split],
    over: GridParameter,
    scoring: ScoringSpec,
    solver: str,
    n_jobs: int | None,
) -> list[CrossValidation]:
    """Cross-validate each model on its own grid, with the same folds."""
    if n_jobs is not None and (isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(f"n_jobs is {n_jobs!r:.60}. Give a number of workers, or -1 for all cores.")
    solver = validate_solver_name(solver)
    scorings = [
        resolve_scoring(scoring, canonical.convex_problem.loss, get_row_data(canonical).y)
        for canonical in models
    ]
    grids = [build_grid(canonical, splits, spec, over, solver) for canonical, spec in zip(models, grid_specs)]
    tasks: list[tuple[Any, ...]] = []
    known_results = []
    for canonical, grid, model_scoring in zip(models, grids, scorings):
        ridge_results = score_ridge_folds(canonical, grid, splits, model_scoring, solver)
        known_results += ridge_results
        points = grid.points
        unsolved_splits = [split for split, result in zip(splits, ridge_results) if result is None]
        for split, removed in zip(unsolved_splits, share_removed_rows(canonical, unsolved_splits)):
            tasks.append((canonical, points, split, model_scoring, solver, removed))
    task_results = deque(track_progress(_run_folds(tasks, n_jobs), "Cross-validating", len(tasks)))
    results = [result or task_results.popleft() for result in known_results]
    results_by_model = list(batched(results, len(splits), strict=True))
    kept_indices = _find_solvable_folds(results_by_model)
    return [
        CrossValidation(
            canonical,
            grid,
            tuple(splits[index] for index in kept_indices),
            make_readonly(np.array([folds[index].errors for index in kept_indices])),
            solver,
            scoring=model_scoring.label,
            has_default_scoring=model_scoring.metric is None,
            regularized_fold_count=sum(folds[index].is_regularized for index in kept_indices),
            omitted_fold_count=len(splits) - len(kept_indices),
        )
        for canonical, grid, model_scoring, folds in zip(models, grids, scorings, results_by_model)
    ]


def _run_folds(tasks: Sequence[tuple[Any, ...]], n_jobs: int | None) -> Iterable[FoldErrors]:
    """Call `compute_fold_errors` with the arguments of each task."""
    if n_jobs == 1:
        return starmap(compute_fold_errors, tasks)
    from joblib import Parallel, delayed

    try:
        parallel = Parallel(n_jobs, return_as="generator")
    except ValueError:  # the backend, such as "multiprocessing", returns its results only as a list
        parallel = Parallel(n_jobs)
    return parallel(starmap(delayed(compute_fold_errors), tasks))


def _find_solvable_folds(results_by_model: Sequence[Sequence[FoldErrors]]) -> list[int]:
    """Return the indices of the folds in which every model has a fit. With none, raise the first failure."""
    failures = [
        [result.failure for result in results if result.failure is not None]
        for results in zip(*results_by_model)
    ]
    if all(failures):
        raise InputError(f"No fold has a fit. In the first: {failures[0][0]}") from failures[0][0]
    return [index for index, fold_failures in enumerate(failures) if not fold_failures]
