"""Matching the values of new rows to a factor's levels, with a policy for the values that match none."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from l1forms.errors import InputError

if TYPE_CHECKING:
    from l1forms.modeling.data.frames import Variable

type UnseenPolicy = Literal["error", "nearest", "reference"]

NO_LEVEL = -1
NUMBER_BY_BOOLEAN_TEXT = {"false": 0.0, "true": 1.0}  # a file has a boolean column as text


def validate_unseen_policy(unseen: Any) -> UnseenPolicy:
    if not isinstance(unseen, str) or unseen not in get_args(UnseenPolicy.__value__):
        raise InputError(f'unseen is {unseen!r:.60}. Choose "error", "nearest" or "reference".')
    return unseen  # type: ignore[return-value]


@dataclass(frozen=True)
class LevelMatcher:
    """Finds the level of each value. `unidentified_indices` are the coefficients that no row determined."""

    policy: UnseenPolicy = "error"
    unidentified_indices: tuple[int, ...] = ()

    @property
    def hint(self) -> str:
        """The advice for a value that has no level under this policy."""
        if self.policy == "nearest":
            return (
                'With unseen="nearest", the levels must be numbers, or the new column must be an ordered '
                'factor. Otherwise pass unseen="reference".'
            )
        return 'To use another level in its place, pass unseen="nearest" or unseen="reference".'

    def find_codes(self, factor: Variable, values: Sequence[Any], are_ordered: bool = False) -> list[int]:
        """Return the index in `factor.levels` of each distinct value, or NO_LEVEL."""
        codes = _find_equal_levels(factor, values)
        levels = factor.levels or ()
        unidentified_indices = set(self.unidentified_indices)
        seen_codes = [code for code in range(len(levels)) if factor.start + code not in unidentified_indices]
        if self.policy == "error" or not seen_codes:
            return codes
        is_seen = np.isin(codes, seen_codes)
        numbers = np.array([_parse_number(levels[code]) for code in seen_codes])
        replaced_codes = list(codes)
        for index in np.flatnonzero(~is_seen).tolist():
            number = _parse_number(values[index])
            if self.policy == "reference":
                replaced_codes[index] = seen_codes[0]
            elif np.isfinite(numbers).all() and np.isfinite(number):
                replaced_codes[index] = seen_codes[_find_nearest(numbers, number)]
            elif factor.ordered and codes[index] != NO_LEVEL:
                replaced_codes[index] = seen_codes[_find_nearest(np.array(seen_codes), codes[index])]
            elif are_ordered and is_seen.any():
                seen_indices = np.flatnonzero(is_seen)
                replaced_codes[index] = codes[seen_indices[_find_nearest(seen_indices, index)]]
            else:
                replaced_codes[index] = NO_LEVEL
        return replaced_codes


def _find_equal_levels(factor: Variable, values: Sequence[Any]) -> list[int]:
    """Match by equality, then by text, then as numbers, since a file does not keep the type of a level."""
    codes = [factor.level_codes.get(value, NO_LEVEL) for value in values]
    for make_key in str, _parse_number:
        if NO_LEVEL not in codes:
            break
        code_by_key: dict[Any, int] = {}
        for code, level in enumerate(factor.levels or ()):
            key = make_key(level)
            code_by_key[key] = NO_LEVEL if key in code_by_key else code  # "01" and "1" are one number
        codes = [
            code_by_key.get(make_key(value), NO_LEVEL) if code == NO_LEVEL else code
            for value, code in zip(values, codes)
        ]
    return codes


def _parse_number(value: Any) -> float:
    """Return `value` as a float, or a new NaN, which equals no key, if no float identifies it."""
    if isinstance(value, str):
        value = NUMBER_BY_BOOLEAN_TEXT.get(value.lower(), value)
    try:
        number = float(value)
    except TypeError, ValueError, OverflowError:
        return float("nan")
    return number if abs(number) < 2**53 else float("nan")


def _find_nearest(points: np.ndarray, target: float) -> int:
    """Return the index of the point nearest to `target`. Of two, select the smaller."""
    return int(np.lexsort([points, np.abs(points - target)])[0])
