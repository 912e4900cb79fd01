"""The problem on a working set: coordinate descent identifies the support, and Newton steps finish.

The epochs are accelerated by Anderson extrapolation. For the last iterates b_i and their differences d_i, the
next iterate is sum_i c_i b_i, where c minimizes ||sum_i c_i d_i|| subject to sum_i c_i = 1.

Reference: Bertrand and Massias (2021), "Anderson acceleration of coordinate descent", AISTATS.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.problem.least_squares import MAX_FULL_GRAM_COLUMNS, GramBlock, QuadraticModel
from l1forms.problem.single_precision import approximate_gram, verify_full_rank
from l1forms.solvers.budget import WorkBudget
from l1forms.solvers.working_set import kernels, step_kernels
from l1forms.solvers.working_set.kernels import (
    DENSE,
    GRAM,
    GROUP,
    L1,
    LOWER,
    SPARSE,
    SQUARED,
    UPPER,
    LossData,
    MultiplierUpdate,
)
from l1forms.solvers.working_set.newton import NewtonSystem, RadiusConstraint
from l1forms.utils.arrays import EPS, make_filled
from l1forms.utils.typing import Array

MAX_STALLED_ITERATIONS = 30
MIN_PROGRESS_RATIO = 0.9  # an iteration stalls unless it reduces the smallest step so far by this factor
ANDERSON_DEPTH = 8  # epochs in one extrapolation
MAX_KERNEL_FLOPS = 3e8  # in one compiled call, during which SIGINT is not handled
MAX_CACHED_GROUP_SIZE = 32  # of a group whose own Gram matrix is stored
MAX_LAM_DECREASE = 1000  # the factor by which the multiplier update may decrease lam
MAX_MULTIPLIER_STEPS = 300
MAX_CONSECUTIVE_NEWTON_STEPS = 20  # on lam; later, every other step is a bisection
INEXACT_RADIUS_TOLERANCE = 0.01  # relative, while the working set is still changing
MIN_APPROXIMATED_FRACTION = 0.65  # of the entries of X'X; fewer cost less in float64 than all in float32
MAX_STATE_ERROR = 16  # in error bounds
MAX_RESCALING_ERROR = 1e-8  # relative excess of a norm that may be removed by scaling the coefficients


def combine_term_weights(lam: Array, term_weights: Array) -> Array:
    """Return the penalty weights sum_k lam[k] * term_weights[k]."""
    if len(lam) == 1:
        return lam[0] * term_weights[0]
    return lam.dot(term_weights.reshape(len(lam), 3 * term_weights.shape[2])).reshape(term_weights.shape[1:])


class _GroupGrams(NamedTuple):
    columns: Array
    rows: Array  # x_j'X_g for each of `columns`, or 0 if its group has no Gram matrix


class _BracketEnd(NamedTuple):
    excess: float  # P - radius
    coef: Array
    state: Array
    lam: Array


class WorkingSetSubproblem:
    """The columns of a working set, their coefficients, and the state of the loss.

    `gram_block` has the entries of X'X computed so far. `quadratic` caches it for the active-set refinement.
    `design_bounds` has the lower and upper bounds of all the columns of the design, or is None for no bounds.
    """

    def __init__(
        self,
        quadratic: QuadraticModel,
        gram_block: GramBlock | None,
        design_bounds: Array | None = None,
        budget: WorkBudget | None = None,
    ) -> None:
        self.quadratic = quadratic
        self.design_bounds = design_bounds
        self.budget = budget or WorkBudget(quadratic.design)
        self.gram_block = gram_block
        self.coef = self.column_norms = self.state = np.zeros(0)
        self.loss = LossData(GRAM)
        self.group_grams = np.empty((0, 0))
        self.may_approximate = False  # whether the caller refines a solution until `is_state_accurate`
        self.approximate_block: GramBlock | None = None  # all of X'X, in single precision
        self.is_gram_deferred = False  # the epochs use X until they have cost as much as forming X'X
        self.stall_count = 0  # of calls of `_minimize_penalized` that did not converge
        self.is_ill_conditioned = False  # whether forming X'X lost digits of the last Hessian

    def set_blocks(self, columns: Array, starts: Array, term_weights: Array, coef: Array) -> None:
        """Switch to `columns`, in blocks that begin at `starts`. `loss` and `state` must be set next."""
        self.columns = columns
        self.starts = starts
        self.term_weights = term_weights
        self.coef = coef[columns]
        self.column_norms = self.quadratic.design.column_norms[columns]
        if self.design_bounds is None:
            self.bounds = make_filled((2, len(columns)), np.inf)
            self.bounds[LOWER] = -np.inf
        else:
            self.bounds = self.design_bounds.take(columns, axis=1)
        self.has_groups = len(starts) <= len(columns) or bool(np.count_nonzero(term_weights[:, GROUP]))
        self.loss = LossData(GRAM)  # frees the previous data before the new ones are allocated

    def set_loss(
        self,
        loss: LossData,
        state: Array,
        max_group_size: int = MAX_CACHED_GROUP_SIZE,
        known_grams: _GroupGrams | None = None,
    ) -> None:
        """Use `loss`, whose `state` is that of `coef`.

        Groups up to `max_group_size` get a Gram matrix. `known_grams` must be those of the same loss.
        """
        self.loss = loss
        self.state = state
        dense_count = len(self.coef) * loss.matrix.shape[1]
        entry_count = dense_count + 4 * len(loss.data)  # an indirect access costs about four direct ones
        self._prepare_epochs(entry_count, max_group_size, known_grams)

    def set_columns(
        self,
        columns: Array,
        starts: Array,
        term_weights: Array,
        coef: Array,
        correlations: Array,
        *,
        is_temporary: bool,
    ) -> None:
        """Call `set_blocks`, and set the loss on `columns`. If `is_temporary`, defer forming X'X."""
        quadratic = self.quadratic
        design = quadratic.design
        column_count = len(columns)
        residuals = self.state if is_temporary and self.loss.layout != GRAM else None
        known_grams = _GroupGrams(self.columns, self.group_grams) if self.group_grams.size else None
        self.set_blocks(columns, starts, term_weights, coef)

        prefers_gram = design.p <= MAX_FULL_GRAM_COLUMNS or (
            not design.is_sparse and column_count * (2 if quadratic.cached_gram is None else 0.5) <= design.n
        )
        can_defer = design.weights is None and self.gram_block is None and quadratic.cached_gram is None
        can_defer &= self.approximate_block is None
        self.is_gram_deferred = prefers_gram and is_temporary and can_defer
        if prefers_gram and not self.is_gram_deferred:
            self._switch_to_gram(correlations)
            return

        means = np.sqrt(design.weight_sum) * design.column_means[columns]
        if design.is_sparse:
            X = design.get_weighted_columns(columns)
            indices = X.indices.astype(np.uintp)
            self.loss = LossData(SPARSE, self.loss.matrix, means, indices, X.indptr.astype(np.uintp), X.data)
        elif design.weights is None:
            self.loss = LossData(DENSE, design.matrix.T, means, columns.astype(np.uintp))
        else:
            X = design.get_weighted_columns(columns)
            self.loss = LossData(DENSE, X.T, means, np.arange(column_count, dtype=np.uintp))
        if residuals is None:
            self.state = np.append(design.sqrt_weights * quadratic.y, 0.0)
            residuals = self.state - self.compute_state_change(self.coef)
        max_group_size = 0 if is_temporary and design.is_sparse else MAX_CACHED_GROUP_SIZE
        self.set_loss(self.loss, residuals, max_group_size, known_grams)

    def _switch_to_gram(self, correlations: Array) -> None:
        block = self.approximate_block or self._try_approximate_gram()
        if block is None:
            block = self.gram_block = self.quadratic.get_gram_block(self.columns, self.gram_block)
        self.is_gram_deferred = False
        self.set_loss(LossData(GRAM, block.get_submatrix(self.columns)), correlations)

    def _try_approximate_gram(self) -> GramBlock | None:
        """Set and return `approximate_block`, if most of X'X is needed and X is well conditioned."""
        quadratic = self.quadratic
        design = quadratic.design
        known_count = 0 if self.gram_block is None else len(self.gram_block.index)
        is_mostly_needed = len(self.columns) ** 2 - known_count**2 > MIN_APPROXIMATED_FRACTION * design.p**2
        if self.may_approximate and is_mostly_needed and quadratic.claim_single_precision():
            gram = approximate_gram(design)
            if verify_full_rank(design, gram):
                quadratic.independent_columns = np.arange(design.p)
                self.approximate_block = GramBlock(np.arange(design.p), gram)
        return self.approximate_block

    def is_state_accurate(self, correlations: Array) -> bool:
        """Return whether `approximate_block` left only rounding error, given the working set's exact X'r."""
        if self.approximate_block is None or self.loss.layout != GRAM:
            return True
        allowances = MAX_STATE_ERROR * self.compute_error_bound() * self.column_norms
        return bool((np.abs(correlations - self.state) <= allowances).all())

    def _prepare_epochs(self, entry_count: int, max_group_size: int, known_grams: _GroupGrams | None) -> None:
        """Set the cost of an epoch, the Gram matrix of each small group, and each L_g."""
        self.epoch_flops = entry_count + 20 * len(self.coef) + 1
        self.lipschitz_constants = self.column_norms**2
        self.group_grams = np.empty((0, 0))
        if not self.has_groups:
            return
        sizes = self.starts[1:] - self.starts[:-1]
        width = sizes[sizes <= min(max_group_size, len(self.state) // 12)].max(initial=0)
        self.group_grams = np.zeros((len(self.coef), width))
        if known_grams is not None and known_grams.rows.shape[1] == width:
            positions = np.full(self.quadratic.design.p, -1)
            positions[known_grams.columns] = np.arange(len(known_grams.columns))
            positions = positions[self.columns]
            known_grams.rows.take(positions, 0, self.group_grams, "wrap")
            self.group_grams[positions < 0] = 0.0
        self.lipschitz_constants = np.empty(len(sizes))
        kernels.compute_group_grams(
            self.loss,
            np.zeros(len(self.state)),
            self.starts,
            self.column_norms,
            self.group_grams,
            self.lipschitz_constants,
        )

    def compute_state_change(self, step: Array) -> Array:
        """Return the decrease of the state for b += step."""
        if self.loss.layout == GRAM:
            return step @ self.loss.matrix
        change = np.zeros(len(self.state))
        kernels.update_state(self.loss, change, -step)
        centered = change[:-1] - change[-1] * self._unit_weights
        return np.append(centered, 0.0)

    def compute_correlations(self, state: Array) -> Array:
        """Return X'r for the working set."""
        if self.loss.layout == GRAM:
            return state
        correlations = np.empty(len(self.coef))
        kernels.compute_correlations(self.loss, state, correlations)
        return correlations

    def compute_all_correlations(self, coef: Array) -> Array:
        """Return X'r for all columns of the design, from the stored residuals if there are any."""
        design = self.quadratic.design
        if self.loss.layout == GRAM or design.weights is not None:
            return -self.quadratic.compute_gradient(coef)
        return design.rmatvec(design.center_values(self.state[:-1]))

    def find_free_columns(self) -> Array:
        """Return the mask of the coefficients that are neither 0 nor at a bound."""
        if self.design_bounds is None:
            return self.coef != 0
        return (self.coef != 0) & (self.bounds[LOWER] < self.coef) & (self.coef < self.bounds[UPPER])

    def _sum_by_block(self, values: Array) -> Array:
        """Return, for each column, the sum of `values` over its block."""
        return np.add.reduceat(values, self.starts[:-1]).repeat(self.starts[1:] - self.starts[:-1])

    def compute_block_norms(self, coef: Array) -> Array:
        """Return ||b_g|| for each column."""
        return np.sqrt(self._sum_by_block(coef * coef))

    def compute_subgradient(self, penalty_weights: Array) -> Array:
        """Return a sign(b) + 2 q b + c b_g / ||b_g||, the gradient of the penalty on the support."""
        subgradient = penalty_weights[L1] * np.sign(self.coef) + 2 * penalty_weights[SQUARED] * self.coef
        if not self.has_groups:
            return subgradient
        return subgradient + penalty_weights[GROUP] * self.coef / replace_zeros(
            self.compute_block_norms(self.coef)
        )

    def compute_error_bound(self) -> float:
        """Return a bound on the rounding error of x_j'r / ||x_j||."""
        return 2 * EPS * (self.quadratic.y_norm + float(self.column_norms.dot(np.abs(self.coef))))

    def run_descent(
        self, penalty_weights: Array, tolerance: float, update: MultiplierUpdate | None = None
    ) -> tuple[float, float]:
        """Run epochs while they are predicted to converge sooner than Newton's method.

        Return the largest scaled step of the last epoch, and the shift of the multiplier.
        """
        update = update or MultiplierUpdate(penalty_weights)
        column_count = len(self.coef)
        if self.is_gram_deferred:
            epoch_budget = column_count / 12
        else:
            expected_newton_steps = 3 if self.has_groups else 1
            epoch_budget = expected_newton_steps * (5 + min(column_count, 2000) / 30 + 3e5 / self.epoch_flops)
        batch_size = min(max(ANDERSON_DEPTH, 1e5 / self.epoch_flops), MAX_KERNEL_FLOPS / self.epoch_flops)
        batch_size = max(1, int(batch_size))
        iterate_history = np.empty((min(ANDERSON_DEPTH, batch_size), column_count + 1))
        scratch = np.zeros((5, column_count))
        previous_step = np.inf
        previous_signs = np.zeros(0)
        while True:
            max_step, shift = kernels.run_epochs(
                self.loss,
                self.state,
                self.coef,
                penalty_weights,
                self.bounds,
                self.starts,
                self.column_norms,
                self.lipschitz_constants,
                self.group_grams,
                tolerance,
                batch_size,
                update,
                iterate_history,
                scratch,
            )
            epoch_budget -= batch_size
            if max_step > tolerance:
                self.budget.spend_work(batch_size * self.epoch_flops)
            if not max_step > tolerance or epoch_budget <= 0:
                return max_step, shift
            signs = np.sign(self.coef)
            if np.array_equal(signs, previous_signs):
                contraction = min(max_step / previous_step, 1)
                if max_step * contraction ** (2 * epoch_budget / batch_size) > tolerance:
                    return max_step, shift
            previous_step = max_step
            previous_signs = signs
            update = self._extrapolate_iterates(
                iterate_history, penalty_weights, update._replace(shift=shift)
            )

    def _extrapolate_iterates(
        self, iterate_history: Array, penalty_weights: Array, update: MultiplierUpdate
    ) -> MultiplierUpdate:
        """Take an Anderson step if it decreases the objective, and return `update` with its shift."""
        step = np.empty(iterate_history.shape[1])
        gram = np.empty((len(iterate_history),) * 2)
        if not step_kernels.compute_anderson_step(iterate_history, self.column_norms, gram, step):
            return update
        shift = max(update.shift + step[-1], update.min_shift)
        is_accepted = self.try_step(
            penalty_weights + shift * update.term_weights, step[:-1] * self.find_free_columns()
        )
        return update._replace(shift=shift) if is_accepted else update

    def try_step(self, penalty_weights: Array, step: Array) -> bool:
        """Take `step` if the objective decreases, and return whether it did. Blocks that cross 0 become 0."""
        return step_kernels.try_step(
            self.loss,
            self.state,
            self.coef,
            penalty_weights,
            self.bounds,
            self.starts,
            self.compute_error_bound() * self.column_norms,
            np.zeros(0) if self.loss.layout == GRAM else self._unit_weights,
            step.copy(),
            np.empty(len(step)),
            np.zeros(len(self.state)),
        )

    @cached_property
    def _unit_weights(self) -> Array:
        design = self.quadratic.design
        return design.sqrt_weights / np.sqrt(design.weight_sum)

    def minimize_objective(
        self, constraints: Sequence[RadiusConstraint], lam: Array, min_lam: Array, tolerance: float
    ) -> None:
        """Minimize subject to `constraints`, and update their entries of `lam`, not below `min_lam`.

        `tolerance` = 0 means the rounding error. For a single radius on a norm, the multiplier update within
        the epochs runs first, and is often sufficient.
        """
        step_tolerance = max(tolerance, self.compute_error_bound())
        needs_newton_step = False
        if len(constraints) == 1 and constraints[0].degree == 1:
            k, radius, _ = constraints[0]
            lower_lam = max(min_lam[k], lam[k] / MAX_LAM_DECREASE)
            update = MultiplierUpdate(self.term_weights[k], radius, 0.0, lower_lam - lam[k])
            max_step, shift = self.run_descent(self.compute_penalty_weights(lam), step_tolerance, update)
            lam[k] = lam[k] + shift if shift > update.min_shift else lower_lam
            if tolerance and max_step <= step_tolerance:
                return
            if max_step <= step_tolerance and self._meet_radius(
                constraints[0], self._compute_norm(constraints[0]), 0.0
            ):
                return
            needs_newton_step = max_step > step_tolerance and lam[k] > lower_lam
        elif self.is_gram_deferred and not constraints:
            max_step, _ = self.run_descent(self.compute_penalty_weights(lam), step_tolerance)
            if max_step <= step_tolerance:
                return
        if self.is_gram_deferred:
            self._switch_to_gram(self.compute_correlations(self.state))
        if needs_newton_step:
            penalty_weights = self.compute_penalty_weights(lam)
            system = NewtonSystem(self, penalty_weights)
            lam_change = system.compute_lam_change(constraints, penalty_weights)
            if abs(lam_change) < lam[k] / 2:
                lam[k] = max(lam[k] + lam_change, lower_lam)
            system.take_step(self.compute_penalty_weights(lam))
        self._minimize_constrained(constraints, lam, min_lam, tolerance)

    def compute_penalty_weights(self, lam: Array) -> Array:
        return combine_term_weights(lam, self.term_weights)

    def _minimize_penalized(self, penalty_weights: Array, tolerance: float) -> None:
        """Alternate between epochs and Newton steps, at fixed `penalty_weights`."""
        best_step = np.inf
        stalled_iterations = 0
        while stalled_iterations < MAX_STALLED_ITERATIONS:
            step_tolerance = max(tolerance, self.compute_error_bound())
            max_step, _ = self.run_descent(penalty_weights, step_tolerance)
            if not max_step > step_tolerance:
                return
            if max_step < MIN_PROGRESS_RATIO * best_step:
                best_step = max_step
                stalled_iterations = 0
            else:
                stalled_iterations += 1
            NewtonSystem(self, penalty_weights).take_step(penalty_weights)
        self.stall_count += 1

    def _minimize_constrained(
        self, constraints: Sequence[RadiusConstraint], lam: Array, min_lam: Array, tolerance: float
    ) -> None:
        """Search for the first constraint's multiplier, and recursively for the others at each of its values.

        With the inner constraints satisfied, the first term's P decreases with its lam, so the Newton steps
        can be bracketed. Unlike in `multiplier_search`, P may jump between tied minimizers. A convex
        combination of the bracket's ends then meets the radius.
        """
        if not constraints:
            self._minimize_penalized(self.compute_penalty_weights(lam), tolerance)
            return
        k, radius, degree = constraints[0]
        inner_constraints = constraints[1:]
        lower = -1.0  # negative until a lam with P > radius is found
        upper = np.inf
        lower_end = upper_end = None
        expansion_factor = 4.0
        for step_index in range(MAX_MULTIPLIER_STEPS):
            self._minimize_constrained(inner_constraints, lam, min_lam, tolerance)
            norm = self._compute_norm(constraints[0])
            excess = norm - radius
            if (excess < 0 and lam[k] <= min_lam[k]) or self._meet_radius(constraints[0], norm, tolerance):
                return

            negligible_lam = self._compute_negligible_lam(k, degree)
            end = _BracketEnd(excess, self.coef.copy(), self.state.copy(), lam.copy())
            if excess > 0:
                lower = lam[k]
                lower_end = end
            else:
                upper = lam[k]
                upper_end = end
            if lower_end and upper_end and (upper - lower <= 4 * EPS * upper or upper <= negligible_lam):
                fraction = upper_end.excess / (upper_end.excess - lower_end.excess)
                self.coef = upper_end.coef + fraction * (lower_end.coef - upper_end.coef)
                self.state = upper_end.state + fraction * (lower_end.state - upper_end.state)
                lam[:] = upper_end.lam + fraction * (lower_end.lam - upper_end.lam)
                return

            penalty_weights = self.compute_penalty_weights(lam)
            system = NewtonSystem(self, penalty_weights)
            active_constraints = [inner for inner in inner_constraints if lam[inner.term_index] > 0]
            lam_change = system.compute_lam_change([constraints[0], *active_constraints], penalty_weights)
            if degree == 2 and norm > 0:  # the step for 1 / sqrt(P), which is closer to linear in lam
                lam_change *= 2 * norm / (radius + np.sqrt(norm * radius))
            next_lam = lam[k] + lam_change
            may_use_newton = step_index < MAX_CONSECUTIVE_NEWTON_STEPS or step_index % 2 == 1
            is_accepted = may_use_newton and lower < next_lam < upper
            if lower <= 0 and upper < np.inf and not (is_accepted and next_lam > upper / expansion_factor):
                next_lam = upper / expansion_factor
                if step_index > 1:
                    expansion_factor *= expansion_factor
                if not next_lam > negligible_lam:
                    next_lam = 0.0 if lower < 0 else negligible_lam
            elif not is_accepted and upper < np.inf:
                next_lam = np.sqrt(lower) * np.sqrt(upper)
            elif not is_accepted:
                next_lam = max(lower * expansion_factor, negligible_lam)
                expansion_factor *= expansion_factor
            lam[k] = max(next_lam, min_lam[k])
            system.take_step(self.compute_penalty_weights(lam))

    def _compute_norm(self, constraint: RadiusConstraint) -> float:
        subgradient = self.compute_subgradient(self.term_weights[constraint.term_index])
        return float(subgradient.dot(self.coef)) / constraint.degree

    def _meet_radius(self, constraint: RadiusConstraint, norm: float, tolerance: float) -> bool:
        """Return whether the term's `norm` equals its radius, possibly after scaling the free coefficients.

        They are scaled only for a single term, and if that changes the gradient by less than rounding error.
        """
        _, radius, degree = constraint
        excess = norm - radius
        if abs(excess) <= radius * (INEXACT_RADIUS_TOLERANCE if tolerance else 4 * EPS):
            return True
        if len(self.term_weights) > 1 or not abs(excess) < MAX_RESCALING_ERROR * norm:
            return False
        free_coef = self.coef * self.find_free_columns()
        sensitivity = self.quadratic.y_norm  # at a minimizer without bounds, |x_j'X b| / ||x_j|| <= ||y||
        if self.design_bounds is not None:
            norm = float(self.compute_subgradient(self.term_weights[0]) @ free_coef) / degree
        max_change = 4 * norm * self.compute_error_bound()
        if self.design_bounds is not None or not abs(excess) * sensitivity < max_change:
            fitted_correlations = self.compute_correlations(self.compute_state_change(free_coef))  # X'X b
            sensitivity = float((np.abs(fitted_correlations) / replace_zeros(self.column_norms)).max())
        if not abs(excess) * sensitivity < max_change:
            return False
        self.coef -= excess / (degree * norm) * free_coef
        return True

    def _compute_negligible_lam(self, term_index: int, degree: int) -> float:
        """Return a lam below which the term's subgradient is smaller than the gradient's rounding error."""
        weights = self.term_weights[term_index].sum(axis=0)
        penalized_mask = (weights > 0) & (self.column_norms > 0)
        scales = self.column_norms[penalized_mask] ** degree / weights[penalized_mask]
        return EPS * (scales.min() if penalized_mask.any() else 1.0) * self.quadratic.y_norm ** (2 - degree)
