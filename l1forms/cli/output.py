"""Writing a command's result: as text or JSON to standard output, and to files."""

import csv
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

import click

from l1forms.cli.parsing import combine_options
from l1forms.errors import InputError
from l1forms.utils.filesystem import check_targets, escape_csv_cell, write_atomically
from l1forms.utils.hints import import_optional
from l1forms.utils.progress import show_progress

PATH_TYPE = click.Path(path_type=Path, readable=False)
add_json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
add_save_option = click.option(
    "--save", type=PATH_TYPE, metavar="FILE", help="Save the fit as .json, for l1forms predict."
)
add_force_option = click.option(
    "--force", is_flag=True, help="Overwrite an existing output file, unless it is an input."
)


def add_output_options(table_description: str, plot_description: str | None = None) -> Callable:
    """Return a decorator that adds --json, --output, --force and, with a description, --plot."""
    output_help = f"Write {table_description} as .csv, or the full result as .json."
    options = [
        add_json_option,
        click.option("--output", "-o", type=PATH_TYPE, metavar="FILE", help=output_help),
    ]
    if plot_description:
        plot_help = f"Plot {plot_description} as .png, .svg or .pdf."
        options.append(click.option("--plot", type=PATH_TYPE, metavar="FILE", help=plot_help))
    return combine_options(*options, add_force_option)


def check_suffix(path: Path | None, *suffixes: str) -> None:
    if path and path.suffix.lower() not in suffixes:
        raise InputError(f"The output file {path} must end with {' or '.join(suffixes)}.")


@dataclass(frozen=True)
class ResultWriter:
    """The destinations that the output options select."""

    as_json: bool
    output_path: Path | None = None
    plot_path: Path | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, Any], input_paths: Iterable[Path]) -> Self:
        """Validate the destinations, so that an unwritable one fails before the computation."""
        output_path = options["output"]
        plot_path = options.get("plot")
        check_targets([output_path, plot_path, options.get("save")], input_paths, options["force"])
        check_suffix(options.get("save"), ".json")
        check_suffix(output_path, ".csv", ".json")
        check_suffix(plot_path, ".png", ".svg", ".pdf")
        if plot_path:
            import_optional("matplotlib", "plot").use("agg")
        return cls(options["as_json"], output_path, plot_path)

    def write_result(
        self,
        *,
        build_text: Callable[[], object],
        build_record: Callable[[], object],
        build_rows: Callable[[], Iterable[Iterable[object]]] = list,
        build_figure: Callable[[ModuleType], Any] | None = None,
    ) -> None:
        """Build and write only the requested formats. `build_figure` receives the `l1forms.plot` module."""
        text = format_json(build_record()) if self.as_json else str(build_text())
        if self.plot_path and build_figure:
            from l1forms import plot

            plot.save(build_figure(plot), self.plot_path)
        if self.output_path:
            with write_atomically(self.output_path) as temporary_path:
                if self.output_path.suffix.lower() == ".json":
                    temporary_path.write_text(format_json(build_record()) + "\n", "utf-8")
                else:
                    write_csv(temporary_path, (map(escape_csv_cell, row) for row in build_rows()))
        click.echo(text)


def format_json(record: object) -> str:
    return json.dumps(record, allow_nan=False)


@show_progress("Writing the table", None)
def write_csv(path: Path, rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def list_table_rows(table: Any) -> list[Iterable[object]]:
    """Return the header and the rows of a `Table`."""
    return [table.columns, *(row.values() for row in table)]
