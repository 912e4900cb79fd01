"""The `groups` argument of `GroupL2`: lists of members, or a label for each column."""

from collections.abc import Hashable, Iterable, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from l1forms.errors import InputError
from l1forms.modeling.data import frames
from l1forms.modeling.data.coefficient_map import CoefficientMap
from l1forms.utils.typing import Array
from l1forms.utils.validation import format_value

type GroupsLike = Iterable[Iterable[int | str]] | Iterable[Hashable] | Mapping[Any, Any]


class Groups(NamedTuple):
    members: Array  # the indices in each group, concatenated
    sizes: Array
    names: list[Any]


def copy_groups(groups: Any) -> Any:
    """Return a copy of the argument as None, a dict, a list or a 1-D array, with lists for collections."""
    groups = frames.to_dict_if_labeled(groups)
    if groups is None:
        return None
    if isinstance(groups, dict):
        return {key: _to_list(group) for key, group in groups.items()}
    if isinstance(groups, np.ndarray) and groups.ndim == 1 and groups.dtype.kind in "iubU":
        return groups.copy()
    groups = _to_list(groups)
    if not isinstance(groups, list):
        raise InputError(
            f"groups is {format_value(groups)}. Pass a list of lists of columns, or a label for each."
        )
    return groups if set(map(type, groups)) <= {int, str} else list(map(_to_list, groups))


def resolve_groups(groups: Any, columns: CoefficientMap) -> Groups:
    """Convert the result of `copy_groups` to indices into `columns`."""
    if groups is None:
        if not columns.variables:
            raise InputError(
                "groups is missing, and has a default only if X is a data frame. "
                "Pass a list of lists of columns, or a label for each."
            )
        groups = {variable.name: [variable.name] for variable in columns.variables}
    entries = list(groups.values()) if isinstance(groups, dict) else groups
    if isinstance(entries, np.ndarray) or list not in map(type, entries):
        return _group_by_label(groups, columns)
    names = list(groups) if isinstance(groups, dict) else list(range(len(groups)))
    members_and_sizes = _concatenate_index_lists(entries, columns.count)
    if members_and_sizes is not None:
        return Groups(*members_and_sizes, names)
    members = [_find_members(f"Group {name!r:.60}", group, columns) for name, group in zip(names, entries)]
    return Groups(np.concatenate(members), np.array([len(group) for group in members]), names)


def _to_list(value: Any) -> Any:
    """Convert a collection to a list, and return any other value unchanged."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    is_collection = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if is_collection else value


def _concatenate_index_lists(groups: list[Any], column_count: int) -> tuple[Array, Array] | None:
    """Fast path: return the members and sizes if each group is a list of distinct valid indices."""
    if set(map(type, groups)) != {list} or not all(groups):
        return None
    members = list(chain.from_iterable(groups))
    if not set(map(type, members)) <= {int, np.intp} or not 0 <= min(members) <= max(members) < column_count:
        return None
    indices = np.array(members)
    sizes = np.array(list(map(len, groups)))
    pair_codes = np.repeat(np.arange(len(sizes)) * column_count, sizes) + indices  # one per (group, member)
    return (indices, sizes) if np.diff(np.sort(pair_codes)).all() else None


def _find_members(subject: str, group: Any, columns: CoefficientMap) -> list[int]:
    """Return the coefficient indices of one group. `subject` names it in error messages."""
    if isinstance(group, str):
        group = [group]
    if not isinstance(group, list) or not group:
        raise InputError(f"{subject} is {group!r:.60}. Pass each group as a list of one or more columns.")
    indices = [index for member in group for index in columns.find_indices(member, subject)]
    if len(set(indices)) < len(indices):
        raise InputError(f"{subject} is {group!r:.60}, which repeats a member. List each once.")
    return indices


def _group_by_label(labels: Any, columns: CoefficientMap) -> Groups:
    """Return one group per distinct label, in sorted order."""
    if isinstance(labels, dict):
        by_index = {
            index: label for key, label in labels.items() for index in columns.find_indices(key, "groups")
        }
        labels = [by_index.get(index) for index in range(columns.count)]
    elif columns.factors and len(labels) == len(columns.variables):  # a factor's label applies to each level
        labels = [label for label, variable in zip(labels, columns.variables) for _ in variable.levels or [0]]
    if len(labels) != columns.count:
        raise InputError(
            f"groups has {len(labels)} labels but needs {len(columns.variables) or columns.count}. "
            "Pass one for each column, or a list of lists of columns."
        )
    array = np.asarray(labels)
    if array.dtype.kind not in "iub" and any(map(frames.is_missing, labels)):
        index = list(map(frames.is_missing, labels)).index(True)
        raise InputError(
            f"groups has a missing label for {columns.get_name(index)!r:.60}. "
            "Label every column, or pass a list of lists of columns."
        )
    members = array.argsort(kind="stable")
    sorted_labels = array[members]
    boundaries = np.flatnonzero(np.concatenate([[True], sorted_labels[1:] != sorted_labels[:-1], [True]]))
    first_indices = members[boundaries[:-1]]
    names = array[first_indices].tolist() if array is labels else [labels[index] for index in first_indices]
    return Groups(members, np.diff(boundaries), names)
