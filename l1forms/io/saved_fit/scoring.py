"""Applying a saved fit to a table in a file, whose columns are parsed as the fit's variables require."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from l1forms.errors import InputError
from l1forms.io.csv.numbers import format_number, is_number
from l1forms.io.csv.table import RawTable, is_missing, make_level_key, normalize_name
from l1forms.io.notes import format_count, log_note
from l1forms.io.problem_file.data import (
    compute_offset,
    drop_incomplete_rows,
    list_data_columns,
    parse_role_column,
    read_file_table,
)
from l1forms.io.saved_fit.storage import SavedFit
from l1forms.modeling.data.frames import Variable
from l1forms.modeling.data.positions import KeyType
from l1forms.modeling.data.unseen_levels import NO_LEVEL, LevelMatcher, UnseenPolicy
from l1forms.modeling.prediction import PredictionScale
from l1forms.utils.filesystem import escape_csv_cell
from l1forms.utils.hints import suggest_name
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array

OFFSET_ROLES = ("offset", "exposure")
KEY_ROLES = ("positions", "labels")  # of a signal
PREDICTION_NAME = "prediction"


@dataclass(frozen=True, eq=False)
class ScoredTable:
    """The rows of a table as they were read, and the prediction for each."""

    table: RawTable
    prediction: Array

    def iter_rows(self) -> Iterator[Sequence[Any]]:
        """Yield the header and the rows, with the prediction last and with formulas escaped."""
        table = self.table
        name = PREDICTION_NAME
        while name in table.names:
            name += "_new"
        yield [*map(escape_csv_cell, table.names), name]
        is_formula = table.cells.str.contains(r"^[=+\-@].") & ~is_number(table.cells)
        cells = ("'" + table.cells).zip_with(is_formula, table.cells).reshape((-1, len(table.names)))
        decimal_mark = table.resolved_decimal_mark or "."
        for row, value in zip(cells.to_list(), self.prediction.tolist()):
            yield [*row, repr(value).replace(".", decimal_mark)]


@show_progress("Predicting", None)
def score_table(
    fit: SavedFit, data_spec: Mapping[str, Any], scale: PredictionScale, unseen: UnseenPolicy
) -> ScoredTable:
    """Predict each row of the table that `data_spec` describes, with the keys of a problem file's [data]."""
    columns = fit.predictor.columns
    name_by_role = _resolve_roles(fit, data_spec)
    offset_names = {role: name for role, name in name_by_role.items() if role in OFFSET_ROLES}
    variables = [variable for variable in columns.variables if not variable.parents]
    if columns.axis:
        names = [name for role, name in name_by_role.items() if role in KEY_ROLES][:1]
    else:
        names = [variable.name for variable in variables] or data_spec.get("columns", [])
    names = list(map(normalize_name, names))

    raw_table = read_file_table(data_spec, Path(), expected_names=names)
    levels = {normalize_name(factor.name): list(map(str, factor.level_codes)) for factor in columns.factors}
    table = replace(raw_table, date_format=data_spec.get("date_format"))
    table = table.drop_totals_row({level for factor_levels in levels.values() for level in factor_levels})
    table = table.require_columns([*names, *offset_names.values()])
    names = names or list_data_columns(table, offset_names.values())
    _check_column_count(fit, table.source, names)
    if data_spec.get("drop_missing"):
        table = drop_incomplete_rows(table, [*names, *offset_names.values()], levels)

    X: Any
    if columns.axis:
        X = _parse_signal_keys(fit, table, names[0])
    elif variables:
        matcher = LevelMatcher(unseen, columns.unidentified_indices)
        X = {
            variable.name: _parse_variable(table, name, variable, matcher)
            for name, variable in zip(names, variables)
        }
    else:
        X = np.column_stack([table.parse_numbers(name) for name in names])
    offset = compute_offset(
        {role: parse_role_column(table, role, name) for role, name in offset_names.items()}
    )
    prediction = fit.predict(X, 0.0 if offset is None else offset, scale=scale, unseen=unseen)
    return ScoredTable(replace(table, names=raw_table.names), prediction)


def _resolve_roles(fit: SavedFit, data_spec: Mapping[str, Any]) -> dict[str, str]:
    """Return the column of each role. An offset or key in `data_spec` replaces the saved ones."""
    name_by_role: dict[str, str] = {}
    for roles in OFFSET_ROLES, KEY_ROLES:
        source: Mapping[Any, str] = data_spec if data_spec.keys() & roles else fit.record.table_columns
        name_by_role |= {role: normalize_name(source[role]) for role in roles if role in source}
    if data_spec.get("no_offset"):
        if data_spec.keys() & OFFSET_ROLES:
            raise InputError("--no-offset contradicts --offset and --exposure. Remove one.")
        return {role: name for role, name in name_by_role.items() if role not in OFFSET_ROLES}
    if fit.record.has_offset and not name_by_role.keys() & OFFSET_ROLES:
        raise InputError(
            "The fit has an offset, so new rows need one. Name its column with --offset or --exposure, "
            "or add --no-offset."
        )
    if "exposure" in name_by_role and fit.record.loss.link == "identity":
        raise InputError("--exposure needs a fit with a log or logit link. Use --offset.")
    return name_by_role


def _check_column_count(fit: SavedFit, source: str, names: Sequence[str]) -> None:
    """Raise InputError unless `names` are as many as a fit with no column names needs."""
    columns = fit.predictor.columns
    if columns.axis and columns.axis.is_image:
        raise InputError("The fit is an image, which has no values between its pixels. Read its coef.")
    if columns.axis and len(names) != 1:
        raise InputError(
            f"The fit is a signal, and {source} has {len(names)} columns. Name the column of new positions "
            "with --positions, or that of a graph's nodes with --labels."
        )
    if not columns.axis and not columns.variables and len(names) != columns.count:
        raise InputError(
            f"The fit has {columns.count} unnamed coefficients, but {len(names)} columns of {source} are "
            "selected. List one for each, in order, with --columns."
        )


def _parse_signal_keys(fit: SavedFit, table: RawTable, name: str) -> Any:
    columns = fit.predictor.columns
    assert columns.axis is not None
    if columns.axis.key_type is not KeyType.POSITION and columns.variables:
        nodes = Variable(name, 0, columns.names)
        return _parse_variable(table, name, nodes, None)
    positions = columns.axis.sorted_positions
    if positions is None or positions.origin is None:
        return table.parse_numbers(name)
    return table.parse_positions(name).to_numpy()


def _parse_variable(table: RawTable, name: str, variable: Variable, matcher: LevelMatcher | None) -> Array:
    """Return a column as numbers, or as the levels of `variable`. Without `matcher` none may be unseen."""
    if variable.levels is None:
        words = table.get_cells(name).str.to_lowercase()
        if words.is_in(["true", "false"]).all():  # a boolean column of a frame is numeric
            return (words == "true").to_numpy().astype(float)
        return table.parse_numbers(name)

    cells = table.get_cells(name)
    distinct_cells = cells.unique(maintain_order=True)
    values = _convert_cells_to_levels(table, name, distinct_cells, variable)
    equal_codes = np.array(LevelMatcher().find_codes(variable, values))
    codes = np.array(matcher.find_codes(variable, values)) if matcher else equal_codes
    is_missing_value = is_missing(distinct_cells).to_numpy() & (equal_codes == NO_LEVEL)
    is_unidentified = np.isin(variable.start + codes, matcher.unidentified_indices if matcher else ())
    for index in np.flatnonzero(is_missing_value | is_unidentified | (codes == NO_LEVEL)).tolist():
        if is_missing_value[index]:
            message = "is a missing value. Fill it, or omit its row with --drop-missing."
        else:
            other_levels = [level for level in variable.levels if level != values[index]]
            message = f"is not in the training data. {suggest_name(values[index], other_levels)}"
            message += f" {matcher.hint}" if matcher else ""
        raise table.make_cell_error(name, (cells == distinct_cells[index]).arg_true()[0], message)
    if (codes != equal_codes).any():
        replaced_cells = distinct_cells.filter(codes != equal_codes)
        count = format_count(int(cells.is_in(replaced_cells.to_list()).sum()), "unseen value")
        log_note(table.source, f"replaced {count} of {name!r}, such as {replaced_cells[0]!r:.60}.")
    row_codes = cells.replace_strict(distinct_cells, codes).to_numpy()
    return np.fromiter(variable.levels, object)[row_codes]


def _convert_cells_to_levels(table: RawTable, name: str, cells: pl.Series, factor: Variable) -> list[Any]:
    """Return the level that each cell spells, up to case and number format, or else the cell's text."""
    levels_by_key: dict[str, list[Any]] = {}
    for level in factor.level_codes:
        levels_by_key.setdefault(make_level_key(normalize_name(str(level))), []).append(level)
    column = replace(table, names=[name], cells=cells, decimal_mark=table.resolved_decimal_mark)
    values = []
    for index, (cell, is_numeric) in enumerate(zip(map(normalize_name, cells), is_number(cells))):
        matches = levels_by_key.get(make_level_key(cell), [])
        exact_matches = [level for level in matches if normalize_name(str(level)) == cell]
        if len(exact_matches) > 1:
            row_index = (table.get_cells(name) == cells[index]).arg_true()[0]
            message = (
                f"matches each of the fit's levels {exact_matches!r:.80}, which a file does not distinguish. "
                "Merge or rename them, and fit again."
            )
            raise table.make_cell_error(name, row_index, message)
        if len(matches) == 1 or exact_matches:
            values.append((exact_matches or matches)[0])
        elif is_numeric and not matches and not cell.isdecimal():
            line_numbers = table.line_numbers[(table.get_cells(name) == cells[index]).arg_true()[:1]]
            single_cell = replace(column, cells=cells[index : index + 1], line_numbers=line_numbers)
            values.append(format_number(single_cell.parse_numbers(name).item()))
        else:
            values.append(cell)
    return values
