"""A limit on the work of an iterative solver, in proportion to the cost of the method that would follow it.

A stalled solver then adds only a fraction to the total cost. Work is counted, not timed, so the same problem
always goes to the same solver. Its unit is one multiply-add of a matrix-vector product.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from l1forms.linalg.factorization import FACTORIZATION_SPEEDUP, estimate_factorization_flops
from l1forms.problem.design import DesignMatrix

MIN_BUDGET = 4e7  # less work is not worth a change of solver
EXPECTED_FACTORIZATIONS = 20  # in an interior-point method
WORK_PER_ENTRY = 10  # of X, in the other steps of one interior-point iteration
WORK_PER_SPARSE_PRODUCT = 10  # of two entries, in forming a sparse X'X
DENSE_COST_RATIO = 8  # with a dense X the next solver is less accurate, and its refinement costs more


class BudgetExceededError(Exception):
    """A solver has used its budget. The registry handles this, and it never reaches the user."""


@dataclass
class WorkBudget:
    """`cost_ratio` times the work of the interior-point method on `design`, and the work spent so far."""

    design: DesignMatrix
    cost_ratio: float = np.inf
    spent: float = 0.0
    limit: float = np.inf  # a second bound on `spent`, for a solver that has a fallback of its own

    def spend_work(self, amount: float) -> None:
        """Add `amount`, and raise BudgetExceededError if the total exceeds the budget."""
        self.spent += amount
        # The tests are in order of their own cost.
        is_exceeded = self.spent > self.limit or (
            self.spent > self.cost_ratio * MIN_BUDGET
            and self.spent > self.cost_ratio * self._product_work
            and self.spent > self.cost_ratio * (self._product_work + self._factorization_work)
        )
        if is_exceeded:
            raise BudgetExceededError(f"it exceeded its budget after {self.spent:.2g} operations")

    def exhaust_limit(self) -> None:
        """Raise BudgetExceededError as if `limit` were exceeded, unless there is none."""
        if self.limit < np.inf:
            self.limit = -np.inf
            self.spend_work(0.0)

    @cached_property
    def _product_work(self) -> float:
        X = self.design.matrix
        work = float(EXPECTED_FACTORIZATIONS * WORK_PER_ENTRY * X.size)
        if self.design.is_sparse:
            work += WORK_PER_SPARSE_PRODUCT * np.sum(np.bincount(X.indices) ** 2.0)
        return work

    @cached_property
    def _factorization_work(self) -> float:
        design = self.design
        if design.is_sparse:
            pattern = abs(design.matrix)
            flops = estimate_factorization_flops(pattern.T @ pattern)
        else:
            flops = DENSE_COST_RATIO * design.p * float(min(design.n, design.p)) ** 2
        return EXPECTED_FACTORIZATIONS * flops / FACTORIZATION_SPEEDUP
