"""A sum of penalties with one lam and one radius: P(b) = sum_j c_j P_j(D_j b)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operator import NullSpace, Operator
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.problem.penalties import GroupPenalty, L1Penalty, Penalty, SquaredPenalty, StructuredPenalty
from l1forms.utils.typing import Array, Matrix

# Stacked into one term, L1 norms have an exact path. Beyond this size it has too many knots to be of use, and
# the summands' own structure matters more: a chain and a threshold are far faster than one general graph.
MAX_STACKED_L1_ROWS = 10_000


class ConcatenatedOperator(Operator):
    """The rows of several operators. The matrix is built only if it is used."""

    precedence = 0

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.operators = operators
        self.shape = (sum(D.shape[0] for D in operators), operators[0].shape[1])

    def _build_matrix(self) -> Matrix:
        return to_canonical_csr(sp.vstack([D.matrix for D in self.operators]))

    def matvec(self, b: Array) -> Array:
        return np.concatenate([D.matvec(b) for D in self.operators])

    def compute_null_space(self, active_mask: Array) -> NullSpace:
        return detect_operator(self.matrix).compute_null_space(active_mask)

    def scale_rows(self, weights: Array) -> Operator:
        return detect_operator(self.matrix).scale_rows(weights)


@dataclass(frozen=True, eq=False, kw_only=True)
class SumPenalty(Penalty):
    """P(v) = sum_j `factors[j]` P_j(v_j), where v concatenates the rows v_j = D_j b of the `summands`.

    After `simplify_sum` a structured summand has the factor 1, which the routes rely on.
    """

    summands: tuple[Penalty, ...]
    factors: tuple[float, ...]

    @cached_property
    def row_slices(self) -> list[slice]:
        """The rows of v that belong to each summand."""
        row_counts = (summand.operator.shape[0] for summand in self.summands)
        return [slice(start, stop) for start, stop in pairwise(accumulate(row_counts, initial=0))]

    def build_expression(self, v: Any) -> Any:
        return self.add_expressions(
            summand.build_expression(v[rows]) if rows.stop > rows.start else None
            for summand, rows in zip(self.summands, self.row_slices)
        )

    def add_expressions(self, expressions: Iterable[Any]) -> Any:
        """Return P from the summands' CVXPY `expressions`, with None for a summand that has no rows."""
        first, *others = (
            expression if factor == 1 else factor * expression
            for factor, expression in zip(self.factors, expressions)
            if expression is not None
        )
        return sum(others, first)

    def compute_value(self, v: Array) -> float:
        entries = zip(self.factors, self.summands, self.row_slices)
        return sum(factor * summand.compute_value(v[rows]) for factor, summand, rows in entries)

    def with_operator(self, operator: Operator) -> Self:
        summands = tuple(
            summand.with_operator(detect_operator(to_canonical_csr(operator.matrix[rows])))
            for summand, rows in zip(self.summands, self.row_slices)
        )
        return replace(self, operator=operator, summands=summands)


def get_summands(penalty: Penalty) -> tuple[Penalty, ...]:
    """Return the summands of a sum, or any other penalty alone."""
    return penalty.summands if isinstance(penalty, SumPenalty) else (penalty,)


def expand_sums(penalties: Iterable[Penalty]) -> tuple[Penalty, ...]:
    """Return `penalties` with each sum replaced by its summands."""
    return tuple(summand for penalty in penalties for summand in get_summands(penalty))


def has_structured_sums(penalties: Sequence[Penalty]) -> bool:
    """Return whether some penalty is a sum, and all the summands and other penalties are structured."""
    summands = expand_sums(penalties)
    is_structured = all(isinstance(summand, StructuredPenalty) for summand in summands)
    return is_structured and len(summands) > len(penalties)


def add_penalties(factors: Sequence[float], summands: Sequence[Penalty]) -> SumPenalty:
    """Return sum_j `factors[j]` `summands[j]`, for positive factors."""
    formula = " + ".join(
        summand.formula if factor == 1 else f"{factor:g} {summand.formula}"
        for factor, summand in zip(factors, summands)
    )
    row_counts = (summand.operator.shape[0] for summand in summands)
    return SumPenalty(
        ConcatenatedOperator([summand.operator for summand in summands]),
        f"({formula})" if len(summands) > 1 else formula,
        _concatenate_masks(
            [summand.penalized_mask for summand in summands], map(_count_groups, summands), default=True
        ),
        _concatenate_masks([summand.fixed_mask for summand in summands], row_counts, default=False),
        has_user_matrix=any(summand.has_user_matrix for summand in summands),
        summands=tuple(summands),
        factors=tuple(factors),
    )


def simplify_sum(penalty: SumPenalty) -> Penalty:
    """Return the same function with the factors of the structured summands folded into their operators.

    A multiple of a structured penalty is structured, and so is a sum of squares or a small sum of L1 norms.
    """
    factors, summands = zip(*map(_fold_factor, penalty.factors, penalty.summands))
    if factors == (1,):
        return replace(summands[0], formula=penalty.formula)
    operator = ConcatenatedOperator([summand.operator for summand in summands])
    is_small = operator.shape[0] <= MAX_STACKED_L1_ROWS
    for penalty_type in [L1Penalty, SquaredPenalty] if is_small else [SquaredPenalty]:
        if all(type(summand) is penalty_type for summand in summands):
            attributes = {field.name: getattr(penalty, field.name) for field in fields(Penalty)}
            return penalty_type(**attributes).with_operator(detect_operator(operator.matrix))
    return replace(penalty, operator=operator, summands=summands, factors=factors)


def stack_norms(penalty: Penalty) -> GroupPenalty | None:
    """Return a simplified sum of L1 and group norms as one group penalty, or None for any other penalty."""
    summands = get_summands(penalty)
    if penalty.fixed_mask is not None or any(
        type(term) not in (L1Penalty, GroupPenalty) for term in summands
    ):
        return None
    group_sizes = [
        term.group_sizes if isinstance(term, GroupPenalty) else np.ones(term.operator.shape[0], int)
        for term in summands
    ]
    return GroupPenalty(detect_operator(penalty.operator.matrix), group_sizes=np.concatenate(group_sizes))


def _fold_factor(factor: float, penalty: Penalty) -> tuple[float, Penalty]:
    """Move `factor` into the operator of a structured penalty. Return the remaining factor with it."""
    if factor == 1 or not isinstance(penalty, StructuredPenalty):
        return factor, penalty
    D = penalty.operator
    return 1.0, penalty.with_operator(D.scale_rows(np.full(D.shape[0], factor ** (1 / penalty.degree))))


def _count_groups(penalty: Penalty) -> int:
    return len(penalty.group_sizes) if isinstance(penalty, GroupPenalty) else penalty.operator.shape[0]


def _concatenate_masks(masks: Sequence[Array | None], lengths: Iterable[int], default: bool) -> Array | None:
    """Concatenate `masks`, in which None stands for all `default`. Return None if every mask is None."""
    if all(mask is None for mask in masks):
        return None
    return np.concatenate(
        [np.full(length, default) if mask is None else mask for mask, length in zip(masks, lengths)]
    )
