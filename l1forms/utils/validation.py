"""Validation and conversion of the numbers and arrays that users pass.

In each function, `name` is the parameter's name, for the error message.
"""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.utils import limits
from l1forms.utils.arrays import compute_max, to_dense
from l1forms.utils.typing import Array, Matrix

MAX_SHORT_LENGTH = 4096  # of a vector whose temporary copy costs less than a second reduction
MAX_MAGNITUDE = 1e50  # above it, products of sums of squares overflow
MAX_REPR_LENGTH = 60  # characters of a value in an error message


def format_value(value: object) -> str:
    """Return the repr of `value` for an error message, or its type if the repr is long or multiline."""
    text = repr(value)
    if isinstance(value, str) or (len(text) <= MAX_REPR_LENGTH and "\n" not in text):
        return text[:MAX_REPR_LENGTH]
    return f"a {type(value).__name__}"


def _format_location(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def _is_real_scalar(entry: Any) -> bool:
    is_scalar = hasattr(entry, "__float__") and np.ndim(entry) == 0
    return is_scalar and not isinstance(entry, str | bytes | complex | np.datetime64 | np.timedelta64)


def to_float_array(name: str, values: Any) -> Matrix:
    """Return `values` as a float64 array, which is sparse if they are and may share their memory.

    An entry of None becomes NaN.
    """
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise InputError(f"{name} has masked entries. Fill them, or drop their rows.")
    try:
        array = values if sp.issparse(values) else np.asarray(values)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Give a rectangular array.") from None
    hint = "Use fewer rows or columns, or a sparse matrix."
    limits.check_size_limit(limits.DATA_ENTRIES, array.size, f"A copy of {name}", hint)
    if array.dtype.kind == "c":
        raise InputError(f"{name} contains complex numbers. Pass real values, such as its real part.")
    if array.dtype.kind not in "biuf":
        is_temporal = array.dtype.kind in "mM"
        first_numeral = None  # text such as "1.5", which another entry has usually kept from being parsed
        for index, entry in np.ndenumerate(np.asarray(values, object)):
            is_missing_entry = entry is None and len(index) > 0
            if _is_numeral(entry):
                first_numeral = first_numeral or (index, entry)
            elif is_temporal or not (_is_real_scalar(entry) or is_missing_entry):
                raise _make_entry_error(name, index, entry)
        if first_numeral:
            raise _make_entry_error(name, *first_numeral)
    return array.astype(float, copy=False)


def _is_numeral(entry: Any) -> bool:
    try:
        return isinstance(entry, str) and np.isfinite(float(entry))
    except ValueError:
        return False


def _make_entry_error(name: str, index: tuple[int, ...], entry: Any) -> InputError:
    location = _format_location(name, index)
    return InputError(f"{location} is {format_value(entry)}, not a number. Give numbers only.")


def validate_finite(name: str, array: Matrix, hint: str = "Replace it, or drop its row.") -> None:
    """Raise InputError for the first entry that is NaN, infinite or above `MAX_MAGNITUDE` in magnitude."""
    entries = array.data if sp.issparse(array) else array
    if not entries.size or _is_within_limit(entries):
        return
    if sp.issparse(array):
        array = sp.coo_array(array)
        first_invalid = np.argmin(np.abs(array.data) <= MAX_MAGNITUDE)
        index = tuple(coordinates[first_invalid] for coordinates in array.coords)
        value = array.data[first_invalid]
    else:
        index = np.unravel_index(np.argmin(np.abs(array) <= MAX_MAGNITUDE), array.shape)
        value = array[index]
    if np.isfinite(value):
        hint = f"Change its units: the limit is {MAX_MAGNITUDE:g}."
    raise InputError(f"{_format_location(name, index)} is {'NaN' if np.isnan(value) else value}. {hint}")


def _is_within_limit(entries: Array) -> bool:
    if entries.ndim == 1 and entries.size <= MAX_SHORT_LENGTH:
        return compute_max(np.abs(entries)) <= MAX_MAGNITUDE
    return bool(entries.min() >= -MAX_MAGNITUDE and entries.max() <= MAX_MAGNITUDE)


def validate_matrix(name: str, values: Any) -> Matrix:
    """Return `to_float_array(name, values)`. Raise InputError unless it is two-dimensional."""
    array = to_float_array(name, values)
    if array.ndim != 2:
        raise InputError(
            f"{name} has shape {array.shape}, but needs rows and columns. "
            "Use reshape(-1, 1) for one column, or reshape(1, -1) for one row."
        )
    return array


def validate_vector(name: str, values: Any, length: int | None = None, per: str = "row") -> Array:
    """Return a finite one-dimensional copy of a list, a series or a single column.

    `per` is the noun for what each entry corresponds to, as in "one value per row".
    """
    array = to_float_array(name, to_dense(values))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise InputError(
            f"{name} has shape {array.shape}. Give a list or a single column, one value per {per}."
        )
    if length is not None and len(array) != length:
        raise InputError(f"{name} has {len(array)} values but needs {length}. Give one per {per}.")
    validate_finite(name, array)
    return array.copy()


def validate_weights(name: str, values: Any, length: int | None = None, per: str = "row") -> Array:
    """Return `validate_vector(...)`. Raise InputError if an entry is negative."""
    array = validate_vector(name, values, length, per)
    if (array < 0).any():
        first_negative = np.argmax(array < 0)
        raise InputError(f"{name}[{first_negative}] is {array[first_negative]:g}. Give weights of 0 or more.")
    return array


def validate_penalty_weights(name: str, values: Any, length: int | None = None, per: str = "row") -> Array:
    """Return `validate_weights(...)`, except that an entry may be +inf."""
    array = to_dense(to_float_array(name, values))
    is_infinite = array == np.inf
    validated = validate_weights(name, np.where(is_infinite, 0.0, array), length, per)
    validated[is_infinite.ravel()] = np.inf
    return validated


def validate_nonnegative(name: str, value: object) -> float:
    """Return `value` as a float. Raise InputError unless it is a finite real number >= 0."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Real) or isinstance(value, bool):
        raise InputError(f"{name} is {format_value(value)}, not a number. Give a number that is 0 or more.")
    number = float(value)
    if not 0 <= number < math.inf:
        hint = " An infinite lam is radius=0, and an infinite radius is lam=0." if number > 0 else ""
        raise InputError(f"{name} is {number:g}. Give a finite number that is 0 or more.{hint}")
    return number


def validate_integer(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int. Raise InputError unless it is an integer >= `minimum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} is {format_value(value)}. Give an integer, {minimum} or more.")
    return int(value)


def validate_bool(name: str, value: object) -> bool:
    """Return `value` as a bool. Raise InputError unless it is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} is {value!r:.{MAX_REPR_LENGTH}}. Give True or False.")
    return bool(value)
