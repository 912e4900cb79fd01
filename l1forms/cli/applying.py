"""The command that applies a saved fit to a table: predict."""

import csv
import io
from pathlib import Path
from typing import Any

import click

from l1forms.cli.output import (
    PATH_TYPE,
    add_force_option,
    add_json_option,
    check_suffix,
    format_json,
    write_csv,
)
from l1forms.cli.parsing import parse_names
from l1forms.cli.problem_options import add_table_format_options
from l1forms.utils.filesystem import check_targets, write_atomically
from l1forms.utils.progress import show_progress


@click.command("predict")
@click.argument("fit_path", metavar="FIT", type=PATH_TYPE)
@click.argument("table_path", metavar="TABLE", type=PATH_TYPE)
@click.option(
    "--unseen",
    type=click.Choice(["error", "nearest", "reference"]),
    default="error",
    help="What replaces a level that is not in the training data.  [default: error]",
)
@click.option(
    "--scale",
    type=click.Choice(["response", "link"]),
    default="response",
    help="Predict the mean, or the linear predictor.  [default: response]",
)
@click.option("--offset", metavar="NAME", help="The column of the offset.  [default: as in training]")
@click.option("--exposure", metavar="NAME", help="The column whose logarithm is the offset.")
@click.option("--no-offset", is_flag=True, help="Predict at offset 0, which is exposure 1.")
@click.option("--positions", metavar="NAME", help="The column of a signal's new positions.")
@click.option("--labels", metavar="NAME", help="The column of a graph's nodes.")
@click.option(
    "--columns", multiple=True, callback=parse_names, metavar="A,B", help="X, if the fit has no column names."
)
@click.option("--drop-missing", is_flag=True, help="Omit the rows with a missing value.")
@add_table_format_options
@add_json_option
@click.option("--output", "-o", type=PATH_TYPE, metavar="FILE", help="Write the table as .csv or .tsv.")
@add_force_option
def predict_table(
    fit_path: Path, table_path: Path, output: Path | None, as_json: bool, force: bool, **options: Any
) -> None:
    """Apply a saved fit to a table, and append the prediction as its last column.

    FIT is a file from solve --save, cv --save or fit.save. Without --output, the table is printed as CSV.
    """
    from l1forms.io.saved_fit.scoring import score_table
    from l1forms.io.saved_fit.storage import load_fit
    from l1forms.utils.table import format_cell, to_jsonable

    fit = load_fit(fit_path)
    data_spec = {key: value for key, value in options.items() if value is not None}
    scored = score_table(fit, data_spec | {"file": str(table_path)}, options["scale"], options["unseen"])
    check_targets([output], [fit_path, table_path.expanduser()], force)
    check_suffix(output, ".csv", ".tsv")

    csv_delimiter = ";" if scored.table.delimiter == ";" else ","  # the spreadsheet's locale needs it
    if output:
        with write_atomically(output) as temporary_path:
            write_csv(
                temporary_path, scored.iter_rows(), "\t" if output.suffix.lower() == ".tsv" else csv_delimiter
            )
    if as_json:
        click.echo(
            format_json(to_jsonable({"prediction": scored.prediction, "line": scored.table.line_numbers}))
        )
    elif not output:
        buffer = io.StringIO()
        writer = csv.writer(buffer, delimiter=csv_delimiter, lineterminator="\n")
        with show_progress("Formatting the table", None):
            writer.writerows(map(format_cell, row) for row in scored.iter_rows())
        click.echo(buffer.getvalue(), nl=False)


COMMANDS = [predict_table]
