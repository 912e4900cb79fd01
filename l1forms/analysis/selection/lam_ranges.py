"""The ends of the default grid of one term, in canonical units, with the other terms at lam = 0."""

from collections.abc import Callable
from functools import cache

import numpy as np

from l1forms.errors import InputError, L1FormsError, SolveError
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.optimality import pipeline
from l1forms.optimality.degrees_of_freedom import compute_degrees_of_freedom
from l1forms.optimality.optimum import NoMinimizerError, Optimum
from l1forms.optimality.pipeline import Solution
from l1forms.optimality.routes import LeastSquaresRoute
from l1forms.paths.base import compute_loss
from l1forms.paths.batch.squared import compute_ridge_spectrum
from l1forms.paths.grid import PATH_SOLVER_NAMES, solve_grid_point
from l1forms.problem.design import DesignMatrix
from l1forms.problem.penalties import L1Penalty, SquaredPenalty, StructuredPenalty
from l1forms.problem.penalty_sum import get_summands, has_structured_sums
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.solvers.working_set.bounds import build_bounds, project_correlations

MAX_SEARCH_DECADES = 30  # for either end of an axis
LASSO_LAM_RANGE = 1000  # lam_max over the smallest lam, where D selects coefficients
WIDE_LASSO_LAM_RANGE = 100  # the same with fewer rows than columns, for a loss other than the squared one
NEGLIGIBLE_DF = 0.1
L1_DF_FRACTION = 0.8  # of the available degrees of freedom, at the smallest lam
SQUARED_DF_FRACTION = 0.999  # the same for a squared term
SATURATED_LOSS_FRACTION = 1e-10  # of the loss that the term can remove
SATURATED_LOSS_FRACTION_WITHOUT_DF = 1e-4
NEGLIGIBLE_LOSS_FRACTION = 1e-2  # the change in the loss over one decade of lam, relative to all decades
LOSS_RESOLUTION = 1e-6  # relative; a smaller change in the loss may be the error of an inexact solve


def find_lam_range(canonical: CanonicalModel, term_index: int, solver: str) -> tuple[float, float] | None:
    """Return the largest and the smallest lam of an axis, or None if the term has no effect."""
    problem = canonical.convex_problem
    unpenalized = Hyperparameters.make_unpenalized(len(problem.penalties))
    if not isinstance(problem, Problem):
        lam_max = (
            _compute_lasso_lam_max(problem, term_index) if has_structured_sums(problem.penalties) else None
        )
        lam_max = lam_max or canonical.route.compute_lam_max(unpenalized, term_index)
    elif LeastSquaresRoute(problem).has_unattained_min_radius(unpenalized, term_index):
        lam_max = np.inf
    else:
        return _find_least_squares_range(problem, term_index, solver)
    return _find_general_range(canonical, term_index, solver, lam_max) if lam_max else None


def compute_optional_df(optimum: Optimum) -> float | None:
    """Return the degrees of freedom, or None if the route defines none."""
    try:
        return optimum.compute_df()
    except InputError:
        return None


def _is_lasso_like(problem: ConvexProblem, term_index: int) -> bool:
    """Return whether the term has a sum of norms, and acts on the coefficients themselves."""
    summands = get_summands(problem.penalties[term_index])
    has_kink = any(isinstance(summand, StructuredPenalty) and summand.has_kink for summand in summands)
    return has_kink and all(isinstance(summand.operator, SelectionOperator) for summand in summands)


def _estimate_quadratic_lam(problem: ConvexProblem, term_index: int) -> float:
    """Return the lam at which ||D b||² has the trace of the Gram matrix."""
    norms = problem.design.column_norms
    return float(norms @ norms / problem.penalties[term_index].operator.matrix.power(2).sum())


def _compute_max_df(design: DesignMatrix) -> float:
    observed_count = np.count_nonzero(design.explicit_weights)
    return float(min(observed_count - design.has_intercept, np.count_nonzero(design.column_norms)))


def _compute_lasso_lam_max(problem: ConvexProblem, term_index: int) -> float | None:
    """Return lam_max in closed form, for an L1 term on every coefficient and bounds that contain b = 0.

    The loss must be squared. The term may have squared summands, which have no gradient at b = 0.
    """
    summands = get_summands(problem.penalties[term_index])
    norms = [summand for summand in summands if not isinstance(summand, SquaredPenalty)]
    if problem.y is not None or len(norms) != 1 or not isinstance(norms[0], L1Penalty):
        return None
    D = norms[0].operator
    if not isinstance(D, SelectionOperator) or not (weights := D.abs_rmatvec(np.ones(D.shape[0]))).all():
        return None
    bounds = None
    if (constraints := problem.constraints) is not None:
        if not isinstance(constraints.operator, SelectionOperator):
            return None
        if (constraints.lower > 0).any() or (constraints.upper < 0).any():
            return None
        bounds = build_bounds(constraints)
    zero_coef = np.zeros(problem.design.p)
    quadratic = problem.quadratic
    correlations = np.abs(project_correlations(-quadratic.compute_gradient(zero_coef), bounds))
    correlations[correlations <= CERTIFIED_TOLERANCE.data * quadratic.compute_gradient_scale(zero_coef)] = 0.0
    return float((correlations / weights).max())


def _find_least_squares_range(problem: Problem, term_index: int, solver: str) -> tuple[float, float] | None:
    """Return the range from lam_max to lam_max / 1000, extended until the fit has most of the available df.

    A squared term has no lam_max, so its range starts where it adds fewer than `NEGLIGIBLE_DF`.
    """
    if lam_max := _compute_lasso_lam_max(problem, term_index):
        return lam_max, lam_max / LASSO_LAM_RANGE
    unpenalized = Hyperparameters.make_unpenalized(len(problem.penalties))
    simplest = pipeline.solve_at_min_radius(problem, unpenalized, term_index)
    largest_lam = simplest.iterate.lam[term_index]
    if largest_lam == 0:
        return None
    if _is_lasso_like(problem, term_index):
        return largest_lam, largest_lam / LASSO_LAM_RANGE

    latest = simplest
    spectrum = compute_ridge_spectrum(problem) if solver in PATH_SOLVER_NAMES else None

    def solve_at(lam: float) -> Solution:
        nonlocal latest
        point = unpenalized.replace_term(term_index, lam=lam)
        if latest.hyperparameters != point:
            latest = solve_grid_point(problem, point, latest, solver)
        return latest

    def compute_df(lam: float) -> float:
        if spectrum is not None and lam > spectrum.min_lam:
            return float((spectrum.values / (spectrum.values + 2 * lam)).sum())
        return compute_degrees_of_freedom(solve_at(lam))

    @cache
    def compute_unpenalized_df_and_loss() -> tuple[float, float]:
        solution = pipeline.solve_problem(problem, unpenalized)
        return compute_degrees_of_freedom(solution), compute_loss(problem.quadratic, solution.iterate.coef)

    is_squared = problem.penalties[term_index].is_quadratic
    min_df = compute_degrees_of_freedom(simplest)
    if is_squared:
        largest_lam = _estimate_quadratic_lam(problem, term_index)
        for _ in range(MAX_SEARCH_DECADES):
            if compute_df(largest_lam) < min_df + NEGLIGIBLE_DF:
                break
            largest_lam *= 10

    max_df = _compute_max_df(problem.design)
    df_fraction = SQUARED_DF_FRACTION if is_squared else L1_DF_FRACTION
    smallest_lam = largest_lam / 100
    df = min_df
    for _ in range(MAX_SEARCH_DECADES):
        smallest_lam /= 10
        previous_df = df
        df = compute_df(smallest_lam)
        if df < previous_df + NEGLIGIBLE_DF:  # dependent columns and ties may have lowered the maximum
            max_df, min_loss = compute_unpenalized_df_and_loss()
            excess_loss = compute_loss(problem.quadratic, solve_at(smallest_lam).coef) - min_loss
            max_excess_loss = compute_loss(problem.quadratic, simplest.iterate.coef) - min_loss
            if excess_loss <= SATURATED_LOSS_FRACTION * max_excess_loss:
                break
        if df - min_df >= df_fraction * (max_df - min_df):
            break
    return largest_lam, smallest_lam


def _find_general_range(
    canonical: CanonicalModel, term_index: int, solver: str, largest_lam: float
) -> tuple[float, float]:
    """Return the same range for any route. `largest_lam` is lam_max, which may be infinite.

    The df or the fit at lam = 0 may not exist.
    """
    problem = canonical.convex_problem
    route = canonical.route
    unpenalized = Hyperparameters.make_unpenalized(len(problem.penalties))
    if _is_lasso_like(problem, term_index) and largest_lam < np.inf:
        is_wide = problem.design.n < problem.design.p
        return largest_lam, largest_lam / (WIDE_LASSO_LAM_RANGE if is_wide else LASSO_LAM_RANGE)
    latest: Optimum | None = None

    def solve_at(lam: float) -> Optimum:
        nonlocal latest
        latest = route.solve_problem(unpenalized.replace_term(term_index, lam=lam), solver, latest)
        return latest

    df_fraction = L1_DF_FRACTION
    if largest_lam == np.inf:
        initial_lam = _estimate_quadratic_lam(problem, term_index)
        if route.has_minimum(term_index):
            largest_lam = _find_upper_plateau(solve_at, initial_lam)
        else:
            largest_lam = _find_null_loss_lam(solve_at, initial_lam, problem)
        df_fraction = SQUARED_DF_FRACTION
    return largest_lam, _find_smallest_lam(
        solve_at, largest_lam, _compute_max_df(problem.design), df_fraction
    )


def _find_upper_plateau(solve_at: Callable[[float], Optimum], initial_lam: float) -> float:
    """Return the lam above which the loss, which increases with lam, gains a negligible part of its range.

    The search goes up by factors of 10 until the gain per decade falls off. If it was falling from the
    start, the search then goes down until the gain is largest.
    """
    losses: dict[int, float] = {}

    def compute_gain(decade: int) -> float:
        for exponent in decade, decade + 1:
            if exponent not in losses:
                losses[exponent] = solve_at(initial_lam * 10.0**exponent).compute_loss()
        gain = losses[decade + 1] - losses[decade]
        return gain if gain > LOSS_RESOLUTION * abs(losses[decade + 1]) else 0.0

    offsets = (sign * distance for distance in range(MAX_SEARCH_DECADES) for sign in (-1, 1))
    decade = next((offset for offset in offsets if compute_gain(offset)), 0)
    for _ in range(MAX_SEARCH_DECADES):
        if compute_gain(decade - 1) <= compute_gain(decade):
            break
        decade -= 1
    peak_gain = 0.0
    for _ in range(MAX_SEARCH_DECADES):
        peak_gain = max(peak_gain, compute_gain(decade))
        if compute_gain(decade) <= NEGLIGIBLE_LOSS_FRACTION * peak_gain:
            break
        decade += 1
    return initial_lam * 10.0**decade


def _find_null_loss_lam(
    solve_at: Callable[[float], Optimum], initial_lam: float, problem: ConvexProblem
) -> float:
    """Return the lam at which a term without a minimum has moved the loss as far as b = 0 does.

    The loss then has no plateau. The search goes down by factors of 10 to its limit, and then up.
    """

    @cache
    def compute_losses(decade: int) -> tuple[float, float]:
        """Return the loss of the fit, and that of its center alone. They are NaN if there is no fit."""
        try:
            optimum = solve_at(initial_lam * 10.0**decade)
        except NoMinimizerError, SolveError:
            return np.nan, np.nan
        if problem.y is None:
            return optimum.compute_loss(), problem.quadratic.y_norm**2 / 2
        eta = np.full(len(problem.y), optimum.center) + (0.0 if problem.offset is None else problem.offset)
        null_loss = problem.design.apply_weights(problem.loss.compute_values(problem.y, eta)).sum()
        return optimum.compute_loss(), float(null_loss)

    for decade in range(0, -MAX_SEARCH_DECADES, -1):
        min_loss, null_loss = compute_losses(decade)
        loss_range = abs(null_loss - min_loss)
        if compute_losses(decade + 1)[0] - min_loss <= NEGLIGIBLE_LOSS_FRACTION * loss_range:
            break
    for _ in range(MAX_SEARCH_DECADES):
        if compute_losses(decade)[0] - min_loss >= loss_range or np.isnan(compute_losses(decade + 1)[0]):
            break
        decade += 1
    return initial_lam * 10.0**decade


def _find_smallest_lam(
    solve_at: Callable[[float], Optimum], largest_lam: float, max_df: float, df_fraction: float
) -> float:
    """Divide `largest_lam` by 1000, and then by 10 until the df or the loss is near its limit."""

    @cache
    def compute_min_loss() -> float | None:
        try:
            return solve_at(0.0).compute_loss()
        except L1FormsError:  # the loss does not attain its infimum
            return None

    simplest = solve_at(largest_lam)
    max_loss = simplest.compute_loss()
    min_df = df = compute_optional_df(simplest)
    solve_at(largest_lam / 10)  # the warm start of the next solve
    lam = largest_lam / 100
    loss = solve_at(lam).compute_loss()
    for _ in range(MAX_SEARCH_DECADES):
        try:
            optimum = solve_at(lam / 10)
        except SolveError:  # the grid ends at the last lam that can be certified
            break
        lam /= 10
        previous_loss = loss
        previous_df = df
        loss = optimum.compute_loss()
        df = compute_optional_df(optimum)
        saturated_fraction = SATURATED_LOSS_FRACTION_WITHOUT_DF
        is_df_growing = False
        if df is not None and min_df is not None and previous_df is not None:
            if df - min_df >= df_fraction * (max_df - min_df):
                break
            is_df_growing = df >= previous_df + NEGLIGIBLE_DF
            saturated_fraction = SATURATED_LOSS_FRACTION
        gain = previous_loss - loss
        min_loss = compute_min_loss()
        if min_loss is None:  # the coefficients diverge, and the df may grow without any gain
            is_saturated = min(gain, abs(loss)) <= NEGLIGIBLE_LOSS_FRACTION * (max_loss - loss)
        else:
            is_near_minimum = loss - min_loss <= saturated_fraction * (max_loss - min_loss)
            is_saturated = not is_df_growing and (is_near_minimum or gain <= LOSS_RESOLUTION * abs(loss))
        if is_saturated:
            break
    return lam
