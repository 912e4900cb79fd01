"""The training rows and the held-out rows of each fold."""

from collections.abc import Iterable
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np

from l1forms.analysis.selection.folds import get_response_and_weights
from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.data import frames
from l1forms.modeling.data.alignment import is_default_index, is_pandas_index, validate_alignment
from l1forms.utils.typing import Array, ArrayLike
from l1forms.utils.validation import format_value


class Splitter(Protocol):
    """A cross-validation splitter of scikit-learn, such as `KFold`."""

    def split(self, X: Array, y: Array, groups: ArrayLike | None, /) -> Iterable[tuple[Array, Array]]: ...


type FoldSpec = int | Splitter | ArrayLike | Iterable[tuple[ArrayLike, ArrayLike]]


class RowData(NamedTuple):
    """The data that determine how a model's rows are split."""

    y: Array
    weights: Array
    positions: Array | None  # of the points of a signal
    row_index: Any = None  # the pandas index, if the model has one
    is_binary: bool = False  # whether y encodes two classes


class Split(NamedTuple):
    """The row numbers of one fold."""

    train: Array
    test: Array


def get_row_data(canonical: CanonicalModel) -> RowData:
    if canonical.response is None:
        raise InputError(
            "Cross-validation requires rows of X and y, which a problem from from_cvxpy does not have. "
            "Build a Model with Convex and ConvexLoss."
        )
    y, weights = get_response_and_weights(canonical)
    axis = canonical.columns.axis
    positions = None
    if axis is not None:
        positions = np.arange(len(y)) if axis.positions is None else axis.positions
    if weights is None:
        weights = np.ones(len(y))
    response = canonical.response
    is_binary = canonical.convex_problem.loss.is_binary and bool(((response == 0) | (response == 1)).all())
    return RowData(response, weights, positions, canonical.row_index, is_binary)


def build_splits(rows: RowData, cv: Any, groups: Any, seed: Any) -> list[Split]:
    """Return the folds that `cv` specifies: a count, a splitter, fold labels, or (train, test) pairs."""
    n = len(rows.y)
    frames.reject_column_name("groups", groups)
    if groups is not None and np.shape(groups) != (n,):
        raise InputError(
            f"groups has shape {np.shape(groups)} but there are {n} rows. Give one label per row."
        )
    _validate_row_labels("groups", groups, rows)
    if isinstance(cv, Integral) and not isinstance(cv, bool):
        return _assign_folds(rows, int(cv), groups, seed)
    if isinstance(cv, str | bytes) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise InputError(
            f"cv is {format_value(cv)}. "
            "Give a number of folds, a scikit-learn splitter, fold labels, or (train, test) pairs."
        )
    if hasattr(cv, "split"):
        try:
            cv = list(cv.split(np.empty((n, 1)), rows.y, groups))
        except (TypeError, ValueError) as error:
            raise InputError(f"cv cannot split the {n} rows: {error} Give another cv.") from error
    elif groups is not None:
        raise InputError("groups was given, but cv already lists the folds. Omit one of them.")
    _validate_row_labels("cv", cv, rows)
    entries = cv if getattr(cv, "ndim", None) == 1 else list(cv)
    first_entry = next(iter(entries), ())
    if isinstance(first_entry, str) or not isinstance(first_entry, Iterable):
        return _split_by_labels(entries, rows)
    splits = [_validate_split(fold_index, pair, rows) for fold_index, pair in enumerate(entries)]
    splits = [split for split in splits if rows.weights[split.test].any()]
    if not splits:
        raise InputError("cv holds out no row of positive weight. Give at least one fold that does.")
    return splits


def _split_by_labels(labels: Any, rows: RowData) -> list[Split]:
    """Return a fold for each distinct label, in sorted order."""
    if len(labels) != len(rows.y):
        raise InputError(
            f"cv has {len(labels)} labels but there are {len(rows.y)} rows. "
            "Give a fold label for each row, or each fold as a pair (train, test)."
        )
    observed_indices = np.flatnonzero(rows.weights)
    fold_indices = _encode_labels("cv", np.asarray(labels)[observed_indices])
    if not fold_indices.any():
        raise InputError("cv has the same label in every row of positive weight. Give 2 folds or more.")
    return _list_splits(observed_indices, fold_indices)


def _list_splits(observed_indices: Array, fold_indices: Array) -> list[Split]:
    return [
        Split(observed_indices[fold_indices != index], observed_indices[fold_indices == index])
        for index in range(fold_indices.max() + 1)
    ]


def _assign_folds(rows: RowData, fold_count: int, groups: Any, seed: Any) -> list[Split]:
    """Interleave the points of a signal, so that each has training neighbors. Shuffle any other rows."""
    if fold_count < 2:
        raise InputError(f"cv is {fold_count}. Give 2 folds or more.")
    if isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**32:
        raise InputError(f"seed is {seed!r:.60}. Give an integer from 0 to 2**32 - 1.")
    observed_indices = np.flatnonzero(rows.weights)
    if groups is None:
        group_codes = np.arange(len(observed_indices))
        noun = "rows of positive weight" if len(observed_indices) < len(rows.y) else "rows"
    else:
        group_codes = _encode_labels("groups", np.asarray(groups)[observed_indices])
        noun = "groups"
    group_count = int(group_codes.max()) + 1
    if fold_count > group_count:
        raise InputError(f"There are {fold_count} folds but only {group_count} {noun}. Give a smaller cv.")
    group_folds = np.empty(group_count, int)
    round_robin = np.arange(group_count) % fold_count
    if rows.positions is not None and groups is None:
        group_folds[np.argsort(rows.positions[observed_indices], kind="stable")] = round_robin
    elif rows.is_binary and groups is None:
        group_folds = _stratify_rows(rows.y[observed_indices], fold_count, int(seed))
    else:  # the same folds as KFold(fold_count, shuffle=True, random_state=seed)
        group_folds[np.random.RandomState(int(seed)).permutation(group_count)] = np.sort(round_robin)
    return _list_splits(observed_indices, group_folds[group_codes])


def _stratify_rows(classes: Array, fold_count: int, seed: int) -> Array:
    """Return each row's fold, as StratifiedKFold(fold_count, shuffle=True, random_state=seed) assigns it."""
    generator = np.random.RandomState(seed)
    fold_indices = np.empty(len(classes), int)
    start = 0
    for class_mask in classes == classes[0], classes != classes[0]:
        stop = start + int(class_mask.sum())
        fold_indices[class_mask] = generator.permutation(np.sort(np.arange(start, stop) % fold_count))
        start = stop
    return fold_indices


def _encode_labels(name: str, labels: Array) -> Array:
    try:
        unique_labels, codes = np.unique(labels, return_inverse=True)
        if (unique_labels == unique_labels).all():  # false for NaN
            return codes
    except TypeError:
        pass
    raise InputError(f"{name} has a missing label, or labels of mixed types. Give every row a label.")


def _validate_row_labels(name: str, values: Any, rows: RowData) -> None:
    """Raise InputError if `values`, which has an entry for each row, is indexed unlike the model's rows."""
    validate_alignment(
        {"the model's rows": rows.row_index, name: frames.get_row_index(values)},
        hint=f"Pass {name}.loc[y.index] to match by label, or {name}.to_numpy() to match by position.",
    )


def _read_fold_rows(name: str, values: Any, rows: RowData) -> Array:
    """Return one side of a fold as an array. Raise InputError where pandas labels would be misread."""
    array = np.asarray(values)
    if array.dtype == bool:
        _validate_row_labels(name, values, rows)
    elif is_pandas_index(values) and not is_default_index(rows.row_index):
        raise InputError(
            f"{name} is a pandas index, but a fold takes row numbers, and the model's index is not 0, 1, 2, "
            "... Pass y.index.get_indexer(labels) for labels, or call .to_numpy() for row numbers."
        )
    return array


def _validate_split(fold_index: int, pair: Any, rows: RowData) -> Split:
    name = f"cv[{fold_index}]"
    try:
        train, test = pair
        train = _read_fold_rows(f"{name}[0]", train, rows)
        test = _read_fold_rows(f"{name}[1]", test, rows)
    except InputError:
        raise
    except TypeError, ValueError:
        raise InputError(f"{name} is {format_value(pair)}. Give each fold as a pair (train, test).") from None
    n = len(rows.weights)
    split = Split(_validate_row_indices(f"{name}[0]", train, n), _validate_row_indices(f"{name}[1]", test, n))
    if not rows.weights[split.train].any():
        raise InputError(f"{name} trains on no row of positive weight. Give it at least one.")
    overlap = split.test[np.bincount(split.train, minlength=n)[split.test] > 0]
    if len(overlap):
        raise InputError(f"{name} both trains and tests on row {overlap[0]}. Make the two sets disjoint.")
    return split


def _validate_row_indices(name: str, values: Array, n: int) -> Array:
    """Return the row indices that `values` specifies, as indices or as a mask over the `n` rows."""
    if values.dtype == bool and values.shape == (n,):
        return np.flatnonzero(values)
    is_in_range = not values.size or (values.dtype.kind in "iu" and 0 <= values.min() <= values.max() < n)
    if values.ndim != 1 or not is_in_range:
        raise InputError(f"{name} is {format_value(values)}. Give row indices from 0 to {n - 1}.")
    return values.astype(np.intp)
