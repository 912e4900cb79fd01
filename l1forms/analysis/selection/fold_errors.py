"""The solves of one model on a grid, and the held-out errors of one fold."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from l1forms.analysis.selection.downdating import RemovedRows, compute_removed_rows
from l1forms.analysis.selection.folds import Fold
from l1forms.analysis.selection.scoring import Scoring
from l1forms.errors import SolveError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.ridge_regularization import append_ridge_term
from l1forms.optimality.newton.route import NewtonRoute
from l1forms.optimality.optimum import NoMinimizerError, Optimum
from l1forms.paths.batch.groups import can_solve_radii, solve_radii
from l1forms.paths.batch.smooth import Minimizer, solve_smooth_grid
from l1forms.paths.grid import PATH_SOLVER_NAMES, iter_coef_batches, iter_grid_solutions
from l1forms.problem.penalties import StructuredPenalty
from l1forms.problem.penalty_sum import expand_sums, get_summands, has_structured_sums
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem
from l1forms.problem.smooth_losses import ExponentialFamily
from l1forms.utils.typing import Array

MAX_BATCH_ENTRIES = 2_000_000  # of the coefficients, or of their predictions, in memory at once

type Outcome = Optimum | NoMinimizerError | SolveError


class FoldErrors(NamedTuple):
    """The error of one fold at each grid point. It is inf where the training rows have no fit."""

    errors: Array
    is_regularized: bool = False  # whether the fold needed a ridge term
    failure: NoMinimizerError | None = None  # the cause, if no grid point has a fit


def iter_grid_optima(
    canonical: CanonicalModel, points: Sequence[Hyperparameters], solver: str
) -> Iterator[Outcome]:
    """Yield the minimizer at each canonical point, or the error if it has none or none is certified."""
    if isinstance(canonical.convex_problem, Problem):
        yield from iter_grid_solutions(canonical.convex_problem, points, solver)
        return
    done_count = 0
    while done_count < len(points):
        try:
            for optimum in canonical.route.iter_optima(points[done_count:], solver):
                done_count += 1
                yield optimum
        except (NoMinimizerError, SolveError) as error:
            done_count += 1
            yield error


def compute_fold_errors(
    canonical: CanonicalModel,
    points: Sequence[Hyperparameters],
    split: tuple[Array, Array],
    scoring: Scoring,
    solver: str,
    removed: RemovedRows | None = None,
) -> FoldErrors:
    """Fit the training rows of `split` at each of the user's `points`, and score its held-out rows.

    If a direction that no term penalizes separates the training rows, no point has a fit. The fold is then
    solved with a weak ridge term.
    """
    try:
        fold = Fold(canonical, *split, removed or compute_removed_rows(canonical, split[0]))
    except NoMinimizerError as error:  # the pilot of adaptive weights has no fit
        return FoldErrors(np.full(len(points), np.inf), failure=error)
    points = fold.canonical.to_canonical_grid(points)
    if (problem := _to_least_squares(fold.canonical.convex_problem)) is not None:
        if fold.can_skip_tie_rule():
            problem = replace(problem, breaks_ties=False)
        if isinstance(fold.canonical.convex_problem, Problem) or None not in points[0].lam:
            expanded_points = _expand_points(fold.canonical.convex_problem, points)
            batch_size = 1 + MAX_BATCH_ENTRIES // max(len(fold.test), problem.design.p)
            batches = iter_coef_batches(problem, expanded_points, solver, batch_size)
            errors = [fold.compute_errors(coefs.T, scoring=scoring) for coefs in batches]
            return FoldErrors(np.concatenate(errors))
        if len(points[0].lam) == 1 and solver in PATH_SOLVER_NAMES and can_solve_radii(problem, len(points)):
            return _score_radii_of_sum(fold, problem, points, scoring, solver)
    result = _score_optima(fold, _iter_fold_outcomes(fold, points, solver), scoring)
    if result.failure is None:
        return result
    points = [Hyperparameters((*point.lam, 1.0), (*point.radius, None)) for point in points]
    retried = _score_optima(
        fold, iter_grid_optima(append_ridge_term(fold.canonical), points, solver), scoring
    )
    return result if retried.failure else retried._replace(is_regularized=True)


def _iter_fold_outcomes(
    fold: Fold, points: Sequence[Hyperparameters], solver: str
) -> Iterator[Outcome | Minimizer]:
    """Like `iter_grid_optima`. After the first point, a likelihood's minimizers come from one batch."""
    canonical = fold.canonical
    problem = canonical.convex_problem
    is_structured = has_structured_sums(problem.penalties) or isinstance(canonical.route, NewtonRoute)
    if not (is_structured and isinstance(problem.loss, ExponentialFamily)):
        yield from iter_grid_optima(canonical, points, solver)
        return
    if fold.can_skip_tie_rule():  # all minimizers predict alike
        problem = replace(problem, breaks_ties=False)
        canonical = replace(canonical, convex_problem=problem)
    minimizers: list[Minimizer | None] = [None] * len(points)
    if solver in PATH_SOLVER_NAMES and None not in points[0].lam:
        route = NewtonRoute(replace(problem, penalties=expand_sums(problem.penalties)))
        minimizers = solve_smooth_grid(route, _expand_points(problem, points), solver)
    unsolved = [point for point, minimizer in zip(points, minimizers) if minimizer is None]
    outcomes = iter_grid_optima(canonical, unsolved, solver)
    for minimizer in minimizers:
        yield minimizer or next(outcomes)


def _to_least_squares(problem: ConvexProblem) -> Problem | None:
    """Return the least-squares problem with a term for each summand, if it exists. It has grid methods."""
    if isinstance(problem, Problem):
        return problem
    if problem.y is not None or not has_structured_sums(problem.penalties):
        return None
    summands = cast(tuple[StructuredPenalty, ...], expand_sums(problem.penalties))
    return Problem(problem.quadratic, summands, problem.constraints)


def _expand_points(problem: ConvexProblem, points: Sequence[Hyperparameters]) -> Sequence[Hyperparameters]:
    """Give each summand the lam of its sum."""
    if isinstance(problem, Problem):
        return points
    term_indices = [index for index, penalty in enumerate(problem.penalties) for _ in get_summands(penalty)]
    no_radii = (None,) * len(term_indices)
    return [Hyperparameters(tuple(point.lam[i] for i in term_indices), no_radii) for point in points]


def _score_radii_of_sum(
    fold: Fold, expanded: Problem, points: Sequence[Hyperparameters], scoring: Scoring, solver: str
) -> FoldErrors:
    """Solve the radii of the only term by continuation, and the remaining ones by the fold's route."""
    candidates = solve_radii(expanded, [point.radius[0] or 0.0 for point in points])
    errors = np.empty(len(points))
    unsolved_indices = [index for index, candidate in enumerate(candidates) if candidate is None]
    optima = iter_grid_optima(fold.canonical, [points[index] for index in unsolved_indices], solver)
    errors[unsolved_indices] = _score_optima(fold, optima, scoring).errors
    for index, candidate in enumerate(candidates):
        if candidate is not None:
            errors[index] = fold.compute_errors(candidate.coef[:, None], scoring=scoring)[0]
    return FoldErrors(errors)


def _score_optima(fold: Fold, outcomes: Iterator[Outcome | Minimizer], scoring: Scoring) -> FoldErrors:
    """Score each optimum. A SolveError is raised unless the fold's error has already passed its minimum.

    Nearly separated rows can leave the least penalized points without a certificate.
    """
    errors: list[float] = []
    failures = []
    for outcome in outcomes:
        if isinstance(outcome, Optimum | Minimizer):
            errors.append(fold.compute_errors(outcome.coef[:, None], outcome.center, scoring)[0])
            continue
        if isinstance(outcome, NoMinimizerError):
            failures.append(outcome)
        elif not errors or errors[-1] <= min(errors):
            raise outcome
        errors.append(np.inf)
    return FoldErrors(np.array(errors), failure=failures[0] if 0 < len(failures) == len(errors) else None)
