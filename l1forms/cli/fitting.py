"""The commands that fit a problem or check a fit: solve, verify, path, audit, cv and compare."""

from __future__ import annotations

from itertools import product
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import click

from l1forms.cli.hyperparameter_options import (
    NUMBER_LIST,
    add_hyperparameter_options,
    add_varying_term_options,
    resolve_hyperparameters,
    resolve_varying_term,
)
from l1forms.cli.messages import replace_arguments
from l1forms.cli.output import (
    PATH_TYPE,
    ResultWriter,
    add_json_option,
    add_output_options,
    add_save_option,
    list_table_rows,
)
from l1forms.cli.parsing import combine_options, parse_names
from l1forms.cli.problem_options import add_problem_options, load_problem_from_options
from l1forms.errors import InputError
from l1forms.utils.selection_rules import RULES

if TYPE_CHECKING:
    from l1forms.io.problem_file.load import LoadedProblem
    from l1forms.modeling.fit import Fit
    from l1forms.utils.report import Report

add_solver_option = click.option(
    "--solver", default="auto", metavar="NAME", help="auto, native, clarabel or osqp."
)
add_cross_validation_options = combine_options(
    click.option("--folds", "cv", type=int, metavar="K", help="The number of folds.  [default: 5]"),
    click.option("--grid", type=int, metavar="M", help="The number of grid values.  [default: 50]"),
    click.option(
        "--over", type=click.Choice(["lam", "radius"]), help="The parameter of the grid.  [default: lam]"
    ),
    click.option(
        "--scoring", metavar="NAME", help="deviance, mse, mae or misclassification.  [default: the loss]"
    ),
    click.option(
        "--seed", type=int, metavar="N", help="The random seed of the fold assignment.  [default: 0]"
    ),
    click.option(
        "--jobs", "job_count", default=1, metavar="N", help="The number of folds to run in parallel."
    ),
    click.option(
        "--fold-by", metavar="NAME", help="Assign rows with equal values in this column to one fold."
    ),
)


@click.command("solve")
@click.argument("problem_argument", metavar="PROBLEM")
@add_hyperparameter_options
@add_problem_options
@add_solver_option
@add_save_option
@add_output_options("the coefficients", "the fit")
def solve_problem(problem_argument: str, solver: str, **options: Any) -> bool:
    """Fit at one lam or radius.

    PROBLEM is a catalogue name, a problem file (.toml) or a CSV table. If it has a known answer, the fit
    is compared with it.
    """
    from l1forms.io.coefficients import iter_coefficient_rows

    problem = load_problem_from_options(problem_argument, options)
    writer = ResultWriter.from_options(options, problem.files)
    hyperparameters = resolve_hyperparameters(problem, options)
    if (None, None, None) in zip(*hyperparameters.values()):
        raise InputError("Each term needs a --lam or --radius, or a --fraction. Give one, or use l1forms cv.")
    fit = problem.solve(**hyperparameters, solver=solver)
    _save_fit(problem, fit, options["save"])

    comparison: dict[str, Any] = {}
    uses_file_values = all(values == list(getattr(problem, key)) for key, values in hyperparameters.items())
    if problem.answer and uses_file_values:
        differences = problem.differences(fit)
        comparison = {"ok": not differences, "source": problem.answer["source"], "differences": differences}
    writer.write_result(
        build_text=lambda: _format_fit(problem, fit, comparison),
        build_record=lambda: _build_record(problem, fit) | ({"answer": comparison} if comparison else {}),
        build_rows=lambda: iter_coefficient_rows(fit),
        build_figure=lambda plot: _plot_fit(plot, problem, fit),
    )
    return comparison.get("ok", True)


def _save_fit(problem: LoadedProblem, fit: Fit, path: Path | None) -> None:
    if path:
        from l1forms.io.saved_fit.storage import save_fit

        save_fit(fit, path, problem.table_columns)


def _build_record(problem: LoadedProblem, result: Report) -> dict[str, Any]:
    """Return the JSON record of a fit or path, with the positions of a signal that has them."""
    from l1forms.io.coefficients import list_positions

    positions = list_positions(problem.model.canonical.columns)
    return result.to_dict() | ({} if positions is None else {"positions": positions})


def _format_fit(problem: LoadedProblem, fit: Fit, comparison: dict[str, Any]) -> str:
    from l1forms.modeling.terms import expand_terms
    from l1forms.utils.table import format_cell

    lines = [format_cell(problem.title), repr(fit)]
    if any(term.D is not None for term in expand_terms(problem.model.terms)):
        merged_table = fit.merged()
        if 0 < len(merged_table) < len(fit.coef):
            lines.append(f"\n{merged_table}\n")
    if comparison:
        verdict = "agrees with" if comparison["ok"] else "DIFFERS from"
        lines.append(f"The fit {verdict} the known answer. Its source: {format_cell(comparison['source'])}")
        lines.extend(comparison["differences"])
    return "\n".join(filter(None, lines)).rstrip()


def _plot_fit(plot: ModuleType, problem: LoadedProblem, fit: Fit) -> Any:
    """With an X and a term, plot the path of the last term and mark the fit on it. Otherwise plot the fit."""
    if problem.X is None or not fit.terms:
        return fit.plot()
    *other_terms, last_term = fit.terms
    lam = [*(term.lam for term in other_terms), None]
    path = problem.model.path(term=len(other_terms), lam=lam)
    return plot.overview(path, radius=last_term.radius)


@click.command("verify")
@click.argument("problem_argument", metavar="[PROBLEM]", default="diabetes")
@click.option(
    "--radii",
    **NUMBER_LIST,
    metavar="T,T",
    help="The radii to check.  [default: from 0 to beyond radius_max]",
)
@add_varying_term_options
@add_problem_options
@add_solver_option
@add_output_options("the table", "the map from radius to lam")
def verify_forms(problem_argument: str, radii: list[float] | None, solver: str, **options: Any) -> bool:
    """Check that the constrained and the penalized form agree.

    For each radius, solve the constrained form, then the penalized form at its multiplier. PROBLEM is a
    catalogue name, a problem file or a CSV table, and defaults to the lasso on the diabetes data.
    """
    from l1forms.analysis.verification import verify

    problem = load_problem_from_options(problem_argument, options)
    writer = ResultWriter.from_options(options, problem.files)
    term_arguments = {}
    if options["term"] is not None or options["lam"] or writer.plot_path:
        term_arguments = resolve_varying_term(problem, options)
    report = verify(problem.model, radii=radii, solver=solver, **term_arguments)
    writer.write_result(
        build_text=lambda: report,
        build_record=report.to_dict,
        build_rows=lambda: list_table_rows(report.table),
        build_figure=lambda plot: plot.overview(problem.model.path(**term_arguments)),
    )
    return report.ok


@click.command("path")
@click.argument("problem_argument", metavar="PROBLEM")
@click.option("--lam-min", default=0.0, metavar="L", help="Stop at this lam.")
@add_varying_term_options
@add_problem_options
@add_output_options("the knots and their coefficients", "the path")
def trace_path(problem_argument: str, lam_min: float, **options: Any) -> None:
    """Compute the regularization path, which maps radius to lam.

    PROBLEM is a catalogue name, a problem file or a CSV table.
    """
    from l1forms.io.coefficients import KNOT_COLUMNS, iter_knot_rows
    from l1forms.utils.table import Table

    problem = load_problem_from_options(problem_argument, options)
    writer = ResultWriter.from_options(options, problem.files)
    path = problem.model.path(lam_min, **resolve_varying_term(problem, options))
    title, _, note = repr(path).partition("\n")
    writer.write_result(
        build_text=lambda: Table(
            {name: getattr(path, name) for name in KNOT_COLUMNS}, title=title, note=replace_arguments(note)
        ),
        build_record=lambda: _build_record(problem, path),
        build_rows=lambda: iter_knot_rows(path),
        build_figure=lambda plot: plot.overview(path),
    )


@click.command("audit")
@click.argument("problem_argument", metavar="PROBLEM")
@click.option(
    "--coef", "coef_path", type=PATH_TYPE, required=True, metavar="FILE", help="A CSV table of coefficients."
)
@add_hyperparameter_options
@add_problem_options
@add_json_option
def audit_coefficients(problem_argument: str, coef_path: Path, as_json: bool, **options: Any) -> bool:
    """Check whether coefficients from any tool are optimal, and under which convention.

    PROBLEM is a catalogue name, a problem file or a CSV table. --lam or --radius is the claim to test, and
    defaults to the file's value. Without a claim, the audit estimates lam.
    """
    from l1forms.analysis.auditing import audit
    from l1forms.io.coefficients import read_coefficients

    problem = load_problem_from_options(problem_argument, options)
    coef, intercept = read_coefficients(coef_path, problem.model.names)
    arguments = problem.options | resolve_hyperparameters(problem, options)
    arguments["radius"] = problem.model.canonical.convert_fractions(
        arguments.pop("fraction"), arguments["lam"], arguments["radius"]
    )
    if intercept is not None and problem.options.get("intercept") is not False:
        arguments["intercept"] = intercept
    elif intercept:
        raise InputError(
            f"{coef_path} has the intercept {intercept:g}, but the model has none. Add --intercept."
        )
    report = audit(problem.X, problem.y, coef, terms=problem.model.terms, **arguments)
    ResultWriter(as_json).write_result(build_text=lambda: report, build_record=report.to_dict)
    return report.ok


@click.command("cv")
@click.argument("problem_argument", metavar="PROBLEM")
@add_cross_validation_options
@click.option("--rule", type=click.Choice(RULES), help="The selection rule.  [default: min]")
@add_problem_options
@add_solver_option
@add_save_option
@add_output_options("the error at each grid value", "the error")
def cross_validate_problem(
    problem_argument: str, job_count: int, rule: str | None, solver: str, **options: Any
) -> None:
    """Select lam or the radius by cross-validation.

    PROBLEM is a catalogue name, a problem file or a CSV table.
    """
    problem = load_problem_from_options(problem_argument, options)
    writer = ResultWriter.from_options(options, problem.files)
    result = problem.cross_validate(**_get_fold_overrides(options), n_jobs=job_count, solver=solver)
    selected_rule: Any = rule or problem.cross_validation.get("rule", "min")
    fit = result.fit(selected_rule)
    _save_fit(problem, fit, options["save"])
    writer.write_result(
        build_text=lambda: f"{result}\n\nThe fit selected by the rule {selected_rule}:\n{fit}",
        build_record=lambda: result.to_dict() | {"rule": selected_rule, "fit": _build_record(problem, fit)},
        build_rows=lambda: list_table_rows(result.table()),
        build_figure=lambda plot: plot.cross_validation(result),
    )


@click.command("compare")
@click.argument("problem_arguments", metavar="PROBLEM...", nargs=-1, required=True)
@click.option(
    "--objectives",
    multiple=True,
    callback=parse_names,
    metavar="A,B",
    help="Fit each PROBLEM with each of these values of --objective.",
)
@add_cross_validation_options
@add_problem_options
@add_solver_option
@add_output_options("the ranking")
def compare_problems(
    problem_arguments: tuple[str, ...],
    objectives: list[str] | None,
    job_count: int,
    solver: str,
    **options: Any,
) -> None:
    """Rank several models of the same rows by their error on the same folds.

    Each PROBLEM is a catalogue name, a problem file or a table. The folds are those of the first.
    """
    from l1forms.analysis.selection import compare

    if objectives and options["objective"]:
        raise InputError("--objective contradicts --objectives. Remove one.")
    problems = {}
    for argument, objective in product(problem_arguments, objectives or [""]):
        name = objective if len(problem_arguments) == 1 else " ".join(filter(None, [argument, objective]))
        overrides = {"objective": objective} if objective else {}
        problems[name] = load_problem_from_options(argument, options | overrides)
    if len(problems) < 2:
        raise InputError("compare needs two models. Give several problems, or --objectives lasso,ridge.")
    input_paths = [path for problem in problems.values() for path in problem.files]
    writer = ResultWriter.from_options(options, input_paths)
    arguments = next(iter(problems.values())).get_cross_validation_arguments()
    arguments["grid"] = {name: problem.cross_validation.get("grid") for name, problem in problems.items()}
    models = {name: problem.model for name, problem in problems.items()}
    result = compare(models, **arguments | _get_fold_overrides(options), n_jobs=job_count, solver=solver)
    writer.write_result(
        build_text=lambda: result,
        build_record=result.to_dict,
        build_rows=lambda: list_table_rows(result.table()),
    )


def _get_fold_overrides(options: dict[str, Any]) -> dict[str, Any]:
    return {
        key: options[key] for key in ("cv", "grid", "over", "seed", "scoring") if options[key] is not None
    }


COMMANDS = [
    solve_problem,
    verify_forms,
    trace_path,
    audit_coefficients,
    cross_validate_problem,
    compare_problems,
]
