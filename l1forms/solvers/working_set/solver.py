"""A working-set method for RSS/2 plus L1, group and squared L2 terms on the coefficients themselves.

In the notation of `kernels`, a block with b_g = 0 satisfies the KKT conditions if

    ||soft_threshold(X_g'r, a_g)|| <= c_g,

where an entry of X_g'r counts as 0 if a bound at 0 blocks its direction.
Each round solves the problem on a working set of blocks, and then adds the blocks that violate this the most.

Reference: Massias, Gramfort and Salmon (2018), "Celer: a fast solver for the Lasso with dual extrapolation",
ICML, for working sets of geometrically growing size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from l1forms.errors import SolveError
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.problem.least_squares import MAX_FULL_GRAM_COLUMNS
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.solvers.budget import BudgetExceededError, WorkBudget
from l1forms.solvers.working_set.bounds import build_bounds, find_active_rows, project_correlations
from l1forms.solvers.working_set.central_path import estimate_work, follow_central_path
from l1forms.solvers.working_set.kernels import GROUP, L1, SQUARED
from l1forms.solvers.working_set.newton import MAX_SATURATED_DIMENSION, NewtonSystem, RadiusConstraint
from l1forms.solvers.working_set.subproblem import WorkingSetSubproblem, combine_term_weights
from l1forms.utils.arrays import compute_max
from l1forms.utils.typing import Array

MAX_ROUNDS = 500
MAX_PRUNING_ROUNDS = 30  # afterwards no block leaves the working set, which guarantees termination
MAX_STALLS = 10  # afterwards the active-set refinement or the next solver continues
CONTINUATION_RATIO = 6.0  # by which lam may decrease in one round, while blocks are still being added
MIN_SPARSE_CONTINUATION_RATIO = 60.0  # of lam_max to lam; below it a sparse X is solved at lam directly
MIN_RADIUS_TOLERANCE = 1e-12  # relative, of a radius that equals the minimum norm within the bounds
MAX_SMALL_FRACTION = 0.2  # of the groups, in a working set that counts as small
SMALL_GROWTH_FACTOR = 3  # the groups that it may add for each non-zero one
MIN_DENSE_SUPPORT = 0.67  # as a fraction of p; with such a support, a tall X needs most of X'X anyway
MIN_SATURATED_SUPPORT = 0.8  # as a fraction of n; with such a support, coordinate descent converges slowly
# The work of the rounds before the interior-point method runs, relative to its own.
CENTRAL_PATH_BUDGET = 1.0
GROUP_BUDGET_FRACTION = 0.5  # the Newton steps on groups take longer than their counted work
NEGLIGIBLE_GRADIENT = CERTIFIED_TOLERANCE.data / 2  # relative to the gradient's scale
MAX_INTERPOLANT_SCALE = 100  # of the gradient's scale, relative to that at b = 0
UNPENALIZED_WEIGHT_FRACTION = 1e-3  # of the least positive weight, in the interior-point method

# The tolerance of an inexact round, relative to the largest violation.
INEXACT_TOLERANCE = 0.05
TALL_INEXACT_TOLERANCE = 0.4  # if each epoch reads the columns of a tall X
SINGLE_PRECISION_TOLERANCE = 1e-6  # if X'X itself has an error of about this size


class ColumnBlocks(NamedTuple):
    """The columns of X in blocks, each a group or a single column."""

    order: Array
    starts: Array  # of the blocks, as positions in `order`
    term_weights: Array  # the penalty weights of each term at lam = 1


def solve(
    problem: Problem,
    hyperparameters: Hyperparameters,
    warm_start: Candidate | None = None,
    budget: WorkBudget | None = None,
) -> Candidate:
    quadratic = problem.quadratic
    p = problem.design.p
    is_least_squares = problem.constraints is None and set(hyperparameters.lam) == {0}
    if is_least_squares and p <= problem.design.n and not quadratic.can_factorize(p):
        return Candidate(np.zeros(p), [0.0] * len(problem.penalties))  # the refinement needs one linear solve
    order, starts, term_weights = build_column_blocks(problem.penalties, p)
    bounds = None if problem.constraints is None else build_bounds(problem.constraints)
    fixed_terms = [] if bounds is None else _fix_terms_at_min_radius(problem, hyperparameters, bounds)
    constraints = [
        RadiusConstraint(k, radius, problem.penalties[k].degree)
        for k, radius in enumerate(hyperparameters.radius)
        if radius and k not in fixed_terms
    ]
    lam = np.array([value or 0.0 for value in hyperparameters.lam])
    coef = np.zeros(p) if warm_start is None else warm_start.coef.copy()
    if bounds is not None:
        coef = coef.clip(*bounds)
    zero_radius_terms = [k for k, radius in enumerate(hyperparameters.radius) if radius == 0]
    if zero_radius_terms:  # their columns are excluded, and the refinement finds their multipliers
        kept_mask = ~term_weights[zero_radius_terms].any(axis=(0, 1))
        coef[order[~kept_mask]] = 0.0
        order = order[kept_mask]
        term_weights = term_weights.compress(kept_mask, axis=2)
        starts = np.unique(np.append(0, np.cumsum(kept_mask))[starts])

    correlations = -quadratic.compute_gradient(coef)[order]
    ordered_bounds = None if bounds is None else bounds.take(order, axis=1)
    for k, radius, degree in constraints:
        if warm_start is not None and 0 < warm_start.lam[k] < np.inf:
            lam[k] = warm_start.lam[k]
        else:
            projected = project_correlations(correlations, ordered_bounds)
            lam[k] = estimate_initial_lam(projected, term_weights[k], radius, degree)
    subproblem = WorkingSetSubproblem(
        quadratic, None if warm_start is None else quadratic.latest_block, bounds, budget
    )
    blocks = ColumnBlocks(order, starts, term_weights)
    if p > MAX_FULL_GRAM_COLUMNS and len(order):
        subproblem = _solve_blocks(
            subproblem, blocks, constraints, lam, coef, is_cold_start=warm_start is None
        )
    elif len(order):
        subproblem.set_columns(order, starts, term_weights, coef, correlations, is_temporary=False)
        subproblem.minimize_objective(constraints, lam, np.zeros(len(lam)), 0.0)
        if subproblem.stall_count and p > problem.design.n:  # a nearly interpolating fit needs the rounds
            subproblem = WorkingSetSubproblem(quadratic, None, bounds, budget)
            subproblem = _solve_blocks(subproblem, blocks, constraints, lam, coef, is_cold_start=True)
        else:
            coef[order] = subproblem.coef
    for k in fixed_terms:  # a multiplier that is large enough; the refinement finds the minimum
        gradient_scale = quadratic.compute_gradient_scale(coef)[order]
        lam[k] = estimate_initial_lam(gradient_scale, term_weights[k], 0.0, 1)
    active_masks = None if bounds is None else find_active_rows(problem, coef)
    return Candidate(coef, lam.tolist(), active_masks, is_converged=not subproblem.is_ill_conditioned)


def _fix_terms_at_min_radius(problem: Problem, hyperparameters: Hyperparameters, bounds: Array) -> list[int]:
    """Return the terms whose positive radius leaves their columns one value, and narrow `bounds` to it.

    The point of the box that is nearest to 0 minimizes every term. Raise SolveError if it exceeds a radius.
    """
    nearest = np.clip(0.0, *bounds)
    fixed_terms = []
    for k, (penalty, radius) in enumerate(zip(problem.penalties, hyperparameters.radius)):
        D = penalty.operator
        assert isinstance(D, SelectionOperator)
        min_radius = penalty.compute_value(D.matvec(nearest))
        if radius is None or not min_radius or radius > min_radius * (1 + MIN_RADIUS_TOLERANCE):
            continue
        if radius < min_radius * (1 - MIN_RADIUS_TOLERANCE):
            raise SolveError(f"The bounds require a radius of at least {min_radius:g} for term {k}.")
        bounds[:, D.columns] = nearest[D.columns]
        fixed_terms.append(k)
    return fixed_terms


def build_column_blocks(penalties: Sequence[StructuredPenalty], p: int) -> ColumnBlocks:
    """Order the columns with the groups first. A group of size 1 is treated as an L1 term."""
    term_weights = np.zeros((len(penalties), 3, p))
    grouped_columns = []
    group_sizes = []
    for k, penalty in enumerate(penalties):
        weights = term_weights[k]
        assert isinstance(penalty.operator, SelectionOperator)
        columns = penalty.operator.columns
        row_weights = np.abs(penalty.operator.weights)
        if isinstance(penalty, GroupPenalty):
            in_group = np.repeat(penalty.group_sizes > 1, penalty.group_sizes)
            weights[GROUP, columns[in_group]] = row_weights[in_group]
            grouped_columns.append(columns[in_group])
            group_sizes.append(penalty.group_sizes[penalty.group_sizes > 1])
            columns = columns[~in_group]
            row_weights = row_weights[~in_group]
        if penalty.is_quadratic:
            weights[SQUARED] = np.bincount(columns, row_weights**2, p)
        else:
            weights[L1] = np.bincount(columns, row_weights, p)
    if not grouped_columns:
        return ColumnBlocks(np.arange(p), np.arange(p + 1), term_weights)
    single_columns = np.flatnonzero(~term_weights[:, GROUP].any(axis=0))
    order = np.concatenate([*grouped_columns, single_columns])
    starts = np.cumsum(np.concatenate([[0], *group_sizes, np.ones(len(single_columns), int)]))
    return ColumnBlocks(order, starts, term_weights.take(order, axis=2))


def _solve_blocks(
    subproblem: WorkingSetSubproblem,
    blocks: ColumnBlocks,
    constraints: Sequence[RadiusConstraint],
    lam: Array,
    coef: Array,
    *,
    is_cold_start: bool,
) -> WorkingSetSubproblem:
    """Call `_run_rounds`, and return the last subproblem.

    Rounds that exceed CENTRAL_PATH_BUDGET start again from the result of `follow_central_path`.
    """
    quadratic = subproblem.quadratic
    budget = subproblem.budget
    design = quadratic.design
    term_weights = blocks.term_weights
    is_wide = design.n < min(design.p, MAX_SATURATED_DIMENSION)
    has_one_norm = (
        len(lam) == 1 and (constraints or lam[0]) and not np.count_nonzero(term_weights[0, SQUARED])
    )
    if is_wide and has_one_norm and subproblem.design_bounds is None:
        if not constraints and _try_interpolant(subproblem, blocks, lam[0], coef):
            return subproblem
        fraction = GROUP_BUDGET_FRACTION if len(blocks.starts) <= len(blocks.order) else 1.0
        budget.limit = budget.spent + fraction * CENTRAL_PATH_BUDGET * estimate_work(design)
    try:
        _run_rounds(subproblem, blocks, constraints, lam, coef, is_cold_start=is_cold_start)
        return subproblem
    except BudgetExceededError:
        if budget.spent <= budget.limit:
            raise
    finally:
        budget.limit = np.inf
    weights = term_weights[0].sum(axis=0)
    weights = np.where(weights > 0, weights, UNPENALIZED_WEIGHT_FRACTION * replace_zeros(weights).min())
    radius = constraints[0].radius if constraints else None
    coef[:], lam[0] = follow_central_path(quadratic, blocks.order, blocks.starts, weights, lam[0], radius)
    subproblem = WorkingSetSubproblem(quadratic, None, None, budget)
    _run_rounds(subproblem, blocks, constraints, lam, coef, is_cold_start=False)
    return subproblem


def _try_interpolant(subproblem: WorkingSetSubproblem, blocks: ColumnBlocks, lam: float, coef: Array) -> bool:
    """Set `coef` to a minimizer at lam = 0 and return True, if `lam` is below the rounding error there.

    The rounds could not find the support at such a `lam`. Tie-breaking finds it from the end of the path.
    """
    quadratic = subproblem.quadratic
    term_gradient = lam * blocks.term_weights[0].sum(axis=0)

    def is_negligible(gradient_scale: Array) -> bool:
        return bool((term_gradient < NEGLIGIBLE_GRADIENT * replace_zeros(gradient_scale)[blocks.order]).all())

    if not is_negligible(MAX_INTERPOLANT_SCALE * quadratic.y_norm * quadratic.design.column_norms):
        return False
    interpolant = np.zeros(len(coef))
    _run_rounds(
        WorkingSetSubproblem(quadratic, None, None, subproblem.budget),
        blocks,
        [],
        np.zeros(1),
        interpolant,
        is_cold_start=True,
    )
    if not is_negligible(quadratic.compute_gradient_scale(interpolant)):
        return False
    coef[:] = interpolant
    return True


def _run_rounds(
    subproblem: WorkingSetSubproblem,
    blocks: ColumnBlocks,
    constraints: Sequence[RadiusConstraint],
    lam: Array,
    coef: Array,
    *,
    is_cold_start: bool,
) -> None:
    """Solve on a sequence of working sets, and update `lam` and `coef` in place.

    From a cold start, multipliers decrease by at most CONTINUATION_RATIO per round. For a wide X so does a
    given lam, through `continuation_factor`: far below lam_max, the first epochs would otherwise make many
    more than n coefficients non-zero. Early rounds use X itself, so X'X is formed only for a nearly final
    working set. If X'X has single precision, the last rounds are steps of iterative refinement.
    """
    quadratic = subproblem.quadratic
    design = quadratic.design
    is_tall = design.n > design.p
    order, starts, term_weights = blocks
    bounds = None if subproblem.design_bounds is None else subproblem.design_bounds.take(order, axis=1)
    block_sizes = np.diff(starts)
    block_count = len(block_sizes)
    has_dense_groups = block_count < len(order) and not (is_tall or design.is_sparse)
    block_scales = replace_zeros(design.column_norms[order])
    if block_count < len(order):
        block_scales = np.maximum.reduceat(block_scales, starts[:-1])
    constrained_terms = np.array([constraint.term_index for constraint in constraints], np.intp)
    min_lam = np.zeros(len(lam))

    correlations = -quadratic.compute_gradient(coef)[order]
    penalty_weights = combine_term_weights(lam, term_weights)
    nonsmooth_weights = penalty_weights[L1] + penalty_weights[GROUP]
    has_ridge = penalty_weights[SQUARED].any()
    is_norm_term = ~term_weights[:, SQUARED].any(axis=1)
    # Masks over the blocks.
    is_smooth_at_zero = nonsmooth_weights == 0
    if bounds is not None:
        is_smooth_at_zero &= bounds.all(axis=0)
    kept_mask = np.logical_or.reduceat((coef[order] != 0) | is_smooth_at_zero, starts[:-1])
    working_mask = kept_mask
    initial_size = 1 + int((3 if is_tall else 4) * np.sqrt(design.p) * block_count / len(order))
    continuation_factor = 1.0
    if (
        is_cold_start
        and not constraints
        and 2 * design.p > design.n
        and not (design.is_sparse and design.p <= design.n)
    ):
        projected = project_correlations(correlations, bounds)
        lam_max_ratio = estimate_initial_lam(projected, nonsmooth_weights[None], 0.0, 1)
        if not design.is_sparse or lam_max_ratio > MIN_SPARSE_CONTINUATION_RATIO:
            continuation_factor = _reduce_continuation_factor(lam_max_ratio)
    is_lam_decreasing = bool(constraints) or continuation_factor > 1
    is_exact = False
    subproblem.may_approximate = is_cold_start

    for round_index in range(MAX_ROUNDS):
        # Test the KKT conditions at the lowest lam that this round can use.
        if is_cold_start or round_index:
            min_lam[constrained_terms] = lam[constrained_terms] / CONTINUATION_RATIO
        round_lam = lam if constraints else lam * continuation_factor**is_norm_term
        if is_lam_decreasing:
            penalty_weights = combine_term_weights(np.where(min_lam > 0, min_lam, round_lam), term_weights)
        elif constraints:
            penalty_weights = combine_term_weights(round_lam, term_weights)
        projected = project_correlations(correlations, bounds)
        violations = compute_violations(projected, penalty_weights, starts) / block_scales
        violations[kept_mask] = -np.inf
        violating_count = int(
            np.count_nonzero((violations > subproblem.compute_error_bound()) & ~working_mask)
        )
        if (
            is_exact and not violating_count and not is_lam_decreasing
        ) or subproblem.stall_count > MAX_STALLS:
            return

        # Choose the next working set.
        kept_count = int(np.count_nonzero(kept_mask))
        max_added = max(kept_count, initial_size)
        if has_dense_groups:  # a small working set grows faster, because a pass over X costs several epochs
            small_count = int(MAX_SMALL_FRACTION * block_count)
            max_added = max(max_added, min(SMALL_GROWTH_FACTOR * kept_count, small_count - kept_count))
        if not has_ridge:  # some minimizer has at most n non-zero blocks
            max_added = min(max_added, max(design.n - kept_count, 1 + design.n // 2))
        margin = max_added // (16 if is_tall or has_dense_groups else 8) + 1
        added_count = min(max_added, violating_count + margin, block_count - kept_count)
        is_late_round = round_index > MAX_PRUNING_ROUNDS
        working_mask = kept_mask | working_mask if is_late_round or not violating_count else kept_mask.copy()
        if added_count:
            working_mask[violations.argpartition(-added_count)[-added_count:]] = True
        has_dense_support = is_tall and kept_count > MIN_DENSE_SUPPORT * block_count
        if has_dense_support and not design.is_sparse:
            working_mask[:] = True
        working_starts = np.concatenate([[0], block_sizes[working_mask].cumsum()])
        positions = working_mask.repeat(block_sizes).nonzero()[0]
        is_nearly_final = continuation_factor == 1 and (
            10 * violating_count <= kept_count
            or has_dense_support
            or bool(working_mask.all())
            or is_late_round
        )
        was_approximate = subproblem.approximate_block is not None
        subproblem.set_columns(
            order[positions],
            working_starts,
            term_weights.take(positions, axis=2),
            coef,
            correlations[positions],
            is_temporary=is_cold_start and not is_nearly_final,
        )

        # Solve on it. With a saturated support, only Newton steps can follow the decreasing lam.
        is_saturated = (
            continuation_factor > CONTINUATION_RATIO**2
            and not has_ridge
            and int(np.count_nonzero(subproblem.find_free_columns())) > MIN_SATURATED_SUPPORT * design.n
        )
        if is_saturated:
            subproblem.budget.exhaust_limit()  # the interior-point method is cheaper, if it applies
        is_exact = is_nearly_final or is_saturated or 100 * subproblem.epoch_flops < design.matrix.size
        tolerance = 0.0
        if not is_exact:
            has_costly_epochs = subproblem.epoch_flops > 2 * design.p * len(positions)
            fraction = TALL_INEXACT_TOLERANCE if has_costly_epochs else INEXACT_TOLERANCE
            tolerance = fraction * max(violations.max(), 0.0)
        elif subproblem.approximate_block is not None and not was_approximate:
            is_exact = False
            tolerance = SINGLE_PRECISION_TOLERANCE * max(violations.max(), 0.0)
        round_min_lam = min_lam if violating_count else np.zeros(len(lam))
        subproblem.minimize_objective(constraints, round_lam, round_min_lam, tolerance)
        is_lam_decreasing = continuation_factor > 1 or (
            violating_count > 0 and any(lam[k] == min_lam[k] for k, _, _ in constraints)
        )
        continuation_factor = _reduce_continuation_factor(continuation_factor)
        if is_saturated:
            system = NewtonSystem(subproblem, subproblem.compute_penalty_weights(round_lam))
            system.take_step(subproblem.compute_penalty_weights(lam * continuation_factor**is_norm_term))

        coef[subproblem.columns] = subproblem.coef + 0.0  # -0.0 would miss the gradient cache of `quadratic`
        kept_mask = working_mask.copy()
        kept_mask[working_mask] = np.logical_or.reduceat(subproblem.coef != 0, working_starts[:-1])
        if is_exact:
            correlations = -quadratic.compute_gradient(coef)[order]
            is_exact = is_late_round or subproblem.is_state_accurate(correlations[positions])
        else:
            correlations = subproblem.compute_all_correlations(coef)[order]


def _reduce_continuation_factor(factor: float) -> float:
    return factor / CONTINUATION_RATIO if factor > 2 * CONTINUATION_RATIO else 1.0


def compute_violations(correlations: Array, penalty_weights: Array, starts: Array) -> Array:
    """Return ||soft_threshold(X_g'r, a_g)|| - c_g for each block. It is negative where b_g = 0 is optimal."""
    excesses = np.abs(correlations) - penalty_weights[L1]
    first_columns = starts[:-1]
    if len(first_columns) == len(excesses):
        return excesses - penalty_weights[GROUP]
    norms = np.sqrt(np.add.reduceat(np.maximum(excesses, 0) ** 2, first_columns))
    if np.count_nonzero(norms) < len(norms):
        norms = np.where(norms > 0, norms, np.maximum.reduceat(excesses, first_columns))
    return norms - penalty_weights[GROUP][first_columns]


def estimate_initial_lam(correlations: Array, term_weights: Array, radius: float, degree: int) -> float:
    """Return a lam that would satisfy `radius` if this were the only term and it penalized every column."""
    weights = term_weights.sum(axis=0)
    penalized_mask = weights > 0
    if degree == 1:
        return compute_max(np.abs(correlations[penalized_mask]) / weights[penalized_mask])
    ratios = correlations[penalized_mask] / np.sqrt(weights[penalized_mask])
    return float(np.linalg.norm(ratios) / (2 * np.sqrt(radius)))
