"""The [data] table of a problem file: which columns are read, and with which types."""

import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from l1forms.errors import InputError
from l1forms.io.csv.numbers import is_number
from l1forms.io.csv.table import MISSING_VALUE_MESSAGE, RawTable, is_missing, normalize_name
from l1forms.io.notes import format_count, log_note
from l1forms.io.problem_file.reader import NUMERIC_ORDER
from l1forms.io.tables import read_table
from l1forms.modeling.canonicalize import find_missing_responses
from l1forms.problem.losses import SQUARED_LOSS, Loss
from l1forms.problem.smooth_losses import ExponentialFamily
from l1forms.utils.hints import suggest_name
from l1forms.utils.typing import Array

COLUMN_ROLES = ("response", "sample_weight", "offset", "exposure")
_GENERATED_NAME_PATTERN = re.compile(r"Unnamed: |\.\.\.\d|__index_level_")  # of pandas, readr and pyarrow


def resolve_file_path(file_name: str, base_directory: Path) -> Path:
    """Resolve a path from a problem file, which may use Windows separators or start with `~`."""
    return base_directory / os.path.expanduser(file_name.replace("\\", "/"))


def read_file_table(
    spec: Mapping[str, Any],
    base_directory: Path,
    header_optional: bool = False,
    expected_names: Collection[str] = (),
) -> RawTable:
    """Read the file that the keys `file`, `encoding`, `decimal` and `sheet` of `spec` describe."""
    path = resolve_file_path(spec["file"], base_directory)
    encoding = spec.get("encoding", "utf-8")
    return read_table(path, encoding, spec.get("decimal"), header_optional, expected_names, spec.get("sheet"))


def read_data_table(data_spec: Mapping[str, Any], base_directory: Path) -> RawTable:
    """Return the table of `data.file` or of the inline `data.values`."""
    if ("file" in data_spec) == ("values" in data_spec):
        raise InputError('[data] needs exactly one of file = "table.csv" and values = { y = [...] }.')
    if "file" in data_spec:
        expected_names = [data_spec[role] for role in COLUMN_ROLES if role in data_spec]
        return read_file_table(data_spec, base_directory, expected_names=expected_names)
    columns = data_spec["values"]
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) != 1 or not all(lengths.values()):
        raise InputError(
            f"The lengths in data.values are {lengths}. Give each column one value for each row."
        )
    names = list(map(normalize_name, columns))
    cells = [str(cell).strip() for row in zip(*columns.values()) for cell in row]
    entry_numbers = np.arange(len(cells) // len(names)) + 1
    return RawTable("data.values", names, pl.Series(cells), entry_numbers, decimal_mark=".", row_noun="entry")


def parse_columns(
    table: RawTable,
    data_spec: Mapping[str, Any],
    position_names: Sequence[str],
    fold_group_name: str | None,
    loss: Loss = SQUARED_LOSS,
) -> tuple[pl.DataFrame, list[str]]:
    """Return a frame of all the columns in use, and the names of those that form X.

    The columns of positions, labels and fold groups are in X only if `data.columns` lists them.
    """
    name_by_role = {role: normalize_name(data_spec[role]) for role in COLUMN_ROLES if role in data_spec}
    listed_names = {
        key: list(map(normalize_name, data_spec.get(key, ())))
        for key in ("columns", "drop", "factors", "order")
    }
    assigned_names = [*name_by_role.values(), *listed_names["columns"], *listed_names["drop"]]
    auxiliary_parsers: dict[str, Callable[[RawTable, str], pl.Series]] = {}
    if fold_group_name:
        auxiliary_parsers[normalize_name(fold_group_name)] = RawTable.parse_factor
    if "labels" in data_spec:
        auxiliary_parsers[normalize_name(data_spec["labels"])] = RawTable.parse_factor
    for name in position_names:
        auxiliary_parsers[normalize_name(name)] = RawTable.parse_positions

    table = replace(table, date_format=data_spec.get("date_format")).require_columns(
        [*assigned_names, *listed_names["factors"], *listed_names["order"], *auxiliary_parsers]
    )
    if "response" not in name_by_role:
        raise InputError(
            f"Specify the column of y with --response. {suggest_name('', filter(None, table.names))}"
        )
    if "file" in data_spec:
        table = table.drop_totals_row()
    for name, count in Counter(assigned_names).items():
        if count > 1:
            raise InputError(
                f"The column {name!r} is listed {count} times among response, sample_weight, offset, "
                "exposure, columns and drop. List it once."
            )
    excluded_names = {*assigned_names, *auxiliary_parsers}
    predictor_names = _select_predictors(table, data_spec, listed_names["columns"], excluded_names)
    level_orders = dict.fromkeys(listed_names["factors"]) | _normalize_orders(data_spec.get("order", {}))
    for role, name in name_by_role.items():
        if name in level_orders:
            raise InputError(
                f"The column {name!r} is the {role}, so it must be numeric. Remove it from factors and order."
            )

    is_signal = bool(data_spec.get("signal"))
    level_orders = dict(table.declared_factors) | level_orders
    if data_spec.get("drop_missing"):
        required_names = [name for role, name in name_by_role.items() if role != "response" or not is_signal]
        table = drop_incomplete_rows(
            table, [*required_names, *predictor_names, *auxiliary_parsers], level_orders
        )

    columns = _parse_role_columns(table, name_by_role, is_signal, loss)
    for name in predictor_names:
        if name not in level_orders:
            columns[name] = table.parse_predictor(name)
        elif level_orders[name] == NUMERIC_ORDER:
            columns[name] = table.parse_numeric_factor(name)
        else:
            columns[name] = table.parse_factor(name, level_orders[name])
    for name, parse_column in auxiliary_parsers.items():
        if name not in columns:
            columns[name] = parse_column(table, name)
    return pl.DataFrame(columns), predictor_names


def find_incomplete_rows(table: RawTable, names: Sequence[str], levels_by_name: Mapping[str, Any]) -> Array:
    """Return the mask of the rows with a missing value in `names`. A listed level, such as NA, is a value."""
    incomplete_mask = np.zeros(table.row_count, bool)
    for name in names:
        cells = table.get_cells(name)
        missing_mask = is_missing(cells)
        if isinstance(levels_by_name.get(name), list):
            missing_mask &= ~cells.is_in(levels_by_name[name])
        incomplete_mask |= missing_mask.to_numpy()
    if incomplete_mask.all():
        raise InputError(
            f"{table.source}: every row has a missing value in one of the columns {list(names)!r:.80}. "
            "Fill or exclude the incomplete columns."
        )
    return incomplete_mask


def drop_incomplete_rows(
    table: RawTable, names: Sequence[str], levels_by_name: Mapping[str, Any]
) -> RawTable:
    """Return `table` without the rows of `find_incomplete_rows`, and log their count."""
    incomplete_mask = find_incomplete_rows(table, names, levels_by_name)
    if not incomplete_mask.any():
        return table
    count = f"{incomplete_mask.sum():,} of {format_count(table.row_count, 'row')}"
    first_location = f"{table.row_noun} {table.line_numbers[incomplete_mask.argmax()]}"
    log_note(table.source, f"dropped {count} with a missing value, the first at {first_location}.")
    return table.select_rows(~incomplete_mask)


def parse_role_column(table: RawTable, role: str, name: str) -> Array:
    """Parse the weights, the offset or the exposure."""
    values = table.parse_numbers(name)
    if role == "sample_weight" and (values < 0).any():
        raise table.make_cell_error(name, int(np.argmax(values < 0)), "is negative. Weights must be >= 0.")
    if role == "exposure" and (values <= 0).any():
        message = "has no logarithm. An exposure must be > 0: correct it, or delete its row."
        raise table.make_cell_error(name, int(np.argmax(values <= 0)), message)
    return values


def compute_offset(values_by_role: Mapping[str, Array]) -> Array | None:
    """Return the offset plus the logarithm of the exposure, or None if there is neither."""
    if "exposure" not in values_by_role:
        return values_by_role.get("offset")
    return np.log(values_by_role["exposure"]) + values_by_role.get("offset", 0.0)


def _parse_role_columns(
    table: RawTable, name_by_role: Mapping[str, str], is_signal: bool, loss: Loss
) -> dict[str, pl.Series]:
    """Parse the response, weights and offset. The response may be missing in a signal, or at weight 0."""
    zero_weight_mask = np.zeros(table.row_count, bool)
    columns = {}
    for role, name in name_by_role.items():
        if role == "response":
            continue
        values = parse_role_column(table, role, name)
        if role == "sample_weight":
            zero_weight_mask = values == 0
        columns[name] = pl.Series(name, values)
    name = name_by_role["response"]
    y = _parse_response(table, name, zero_weight_mask, is_signal, loss)
    gap_count = y.null_count()
    if gap_count == len(y):
        raise InputError(f"{table.source}: the column {name!r} has no values. Give another response.")
    if gap_count and is_signal:
        log_note(table.source, f"{name!r} has {format_count(gap_count, 'missing value')}. Each is a gap.")
    return {name: y} | columns


def _parse_response(
    table: RawTable, name: str, zero_weight_mask: Array, is_signal: bool, loss: Loss
) -> pl.Series:
    """Parse y as numbers or, for a binary loss, as two labels. It is null where it is missing."""
    optional_mask = zero_weight_mask | is_signal
    cells = table.get_cells(name)
    missing_mask = is_missing(cells) if loss.is_binary else None
    if missing_mask is not None and not is_number(cells).any() and not missing_mask.all():
        if (missing_mask & pl.Series(~optional_mask)).any():
            row_index = (missing_mask & pl.Series(~optional_mask)).arg_true()[0]
            raise table.make_cell_error(name, row_index, MISSING_VALUE_MESSAGE)
        labels = table.select_rows(~missing_mask.to_numpy()).parse_factor(name).cast(pl.String)
        classes = sorted(labels.unique())
        if len(classes) != 2:
            raise InputError(
                f"{table.source}, column {name!r} has the labels {classes!r:.80}, but the logistic loss "
                "requires exactly two."
            )
        log_note(table.source, f"modeling the probability that {name!r} is {classes[1]!r:.60}.")
        return cells.scatter((~missing_mask).arg_true(), labels).set(missing_mask, None).alias(name)

    y = table.parse_numbers(name, optional_mask if optional_mask.any() else None)
    if isinstance(loss, ExponentialFamily):
        is_invalid = ~loss.is_in_domain(loss.encode_response(y)[1]) & ~np.isnan(y)
        is_invalid &= ~(find_missing_responses(y, loss) & zero_weight_mask)
        if is_invalid.any():
            message = f"is outside the domain of the {loss.name} loss, which requires {loss.domain}."
            raise table.make_cell_error(name, int(is_invalid.argmax()), message)
    return pl.Series(name, y, nan_to_null=True)


def _normalize_orders(orders: Mapping[str, list[Any] | str]) -> dict[str, Any]:
    normalized_orders: dict[str, Any] = {}
    for name, order in orders.items():
        if order != NUMERIC_ORDER:
            order = [normalize_name(str(level)) for level in order]
            if len(set(order)) < len(order):
                raise InputError(
                    f"The order of {name!r} is {order!r:.80}, which repeats a level. List each level once."
                )
        normalized_orders[normalize_name(name)] = order
    return normalized_orders


def list_data_columns(table: RawTable, excluded_names: Collection[str]) -> list[str]:
    """Return the names other than `excluded_names`, without a row index or an empty column."""
    names = []
    first_row = table.cells.head(len(table.names))
    for index, (name, first_cell) in enumerate(zip(table.names, first_row)):
        if name in excluded_names:
            continue
        if _is_row_index(table, name):
            log_note(table.source, f"skipped column {index + 1}, which is a row index.")
        elif not first_cell and (table.get_cells(name) == "").all():
            log_note(table.source, f"skipped the column {name!r:.60}, which is empty.")
        else:
            names.append(name)
    return names


def _is_row_index(table: RawTable, name: str) -> bool:
    """Return whether a column is the index that R or pandas writes: distinct integers or labels."""
    is_unnamed_first = not name and table.names[0] == name
    if not is_unnamed_first and name != "rownames" and not _GENERATED_NAME_PATTERN.match(name):
        return False
    cells = table.get_cells(name)
    is_integer_or_text = cells.str.contains(r"^\d+$").all() or not is_number(cells).all()
    return is_integer_or_text and cells.is_unique().all()


def _select_predictors(
    table: RawTable, data_spec: Mapping[str, Any], listed_names: list[str], excluded_names: set[str]
) -> list[str]:
    """Return the names of X's columns: `listed_names`, or by default all but `excluded_names`."""
    if data_spec.get("signal"):
        if listed_names:
            raise InputError("A signal has no X, but columns are listed. Remove either signal or columns.")
        return []
    names = listed_names if "columns" in data_spec else list_data_columns(table, excluded_names)
    for name in names:
        if not name or (_GENERATED_NAME_PATTERN.match(name) and not listed_names):
            raise InputError(
                f"{table.source}: column {table.names.index(name) + 1} has no name in the source data, and "
                f'may be a row index. Name it, or exclude it with --drop "{name}" '
                f'(in a problem file: drop = ["{name}"]).'
            )
    if not names:
        raise InputError(
            f"{table.source} has no column left for X. To fit one coefficient for each row, add --signal "
            "(in a problem file: signal = true)."
        )
    return names
