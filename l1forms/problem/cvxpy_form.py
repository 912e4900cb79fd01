"""The builder of CVXPY problems. A term's penalized and constrained forms use the same expression."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.problem.constraints import RowConstraint
from l1forms.problem.design import IdentityDesign
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import L1Penalty, Penalty
from l1forms.problem.penalty_sum import SumPenalty
from l1forms.problem.printing.forms import FormPrinter, Notation
from l1forms.problem.problem import ConvexProblem, Hyperparameters, Problem
from l1forms.utils import limits
from l1forms.utils.typing import Array, Matrix


@dataclass(frozen=True, repr=False)
class Form:
    """A plain `cvxpy.Problem`, with its variables, expressions and constraints.

    `Model.form`, `Model.constrained` and `Model.penalized` return one, in the units of the user's data:

        minimize    loss + sum of lam_k P_k over the penalized terms
        subject to  P_k <= radius_k for each constrained term, and the model's linear constraints

    A form prints in a few lines, displays as a formula in a notebook, and `to_code` writes it as a script.

    Attributes
    ----------
    problem : cvxpy.Problem
        The problem, not yet solved.
    coef : cvxpy.Variable
        The coefficients.
    intercept : cvxpy.Variable or None
        The intercept, or None if the model has none.
    loss : cvxpy.Expression
        The loss, on the model's loss scale.
    penalties : list of cvxpy.Expression
        P_k for each term, without the factor lam_k.
    bounds : list of cvxpy.Constraint or None
        P_k <= radius_k for each constrained term, and None for each penalized term. After a solve, the
        `dual_value` of a bound is its term's lam.

    Examples
    --------
    >>> form = lf.lasso(None, [4, 2], loss="rss").constrained(4)
    >>> form
    minimize    sum_squares(y - coef)
    subject to  norm1(coef) <= 4
    where       coef (2), y (2)
    >>> round(float(form.problem.solve("CLARABEL")), 4)
    2.0
    >>> form.coef.value.round(4)
    array([3., 1.])
    >>> round(float(form.bounds[0].dual_value), 4)
    2.0
    """

    problem: cp.Problem
    coef: cp.Variable
    intercept: cp.Variable | None
    loss: cp.Expression
    penalties: list[cp.Expression]
    bounds: list[cp.Constraint | None]
    notation: Notation = field(default_factory=Notation)

    @cached_property
    def _printer(self) -> FormPrinter:
        return FormPrinter(self)

    @property
    def data(self) -> dict[str, Matrix]:
        """Copies of the arrays that `to_code` refers to, by name, in a new dict."""
        return {name: array.copy() for name, array in self._printer.collect_arrays().items()}

    def to_code(self) -> str:
        """Return a plain CVXPY script that solves the problem, given the arrays in `data`.

        Returns
        -------
        str
            Python code that defines `coef`, `bounds` and `problem`, solves it, and reads the dual of each
            bound as `lam`, or as `lam1`, `lam2` and so on for several terms.

        Examples
        --------
        >>> form = lf.lasso(None, [4, 2], loss="rss").constrained(4)
        >>> namespace = form.data
        >>> exec(form.to_code(), namespace)
        >>> round(float(namespace["lam"]), 6)
        2.0
        """
        return self._printer.format_script()

    def __repr__(self) -> str:
        return self._printer.format_text()

    def _repr_latex_(self) -> str:
        return self._printer.format_latex()


class Rows(NamedTuple):
    """The arguments of the loss, and the variable for the intercept in the linear predictor `eta`."""

    y: Array
    eta: cp.Expression
    weights: Array | None
    intercept: cp.Variable | None


class Parameterization(NamedTuple):
    """A form's coefficient `variable`, and the canonical coefficients as an affine expression of it."""

    variable: cp.Variable
    canonical_coef: cp.Expression
    constraints: Sequence[cp.Constraint] = ()  # on the entries of `variable` that `canonical_coef` omits
    rows: Rows | None = None  # in place of the problem's canonical data


def count_nonzeros_and_rows(problem: ConvexProblem, dense_row_count: int) -> tuple[int, int]:
    """Return the arguments of `limits.estimate_form_bytes`. A dense X counts as `dense_row_count` rows."""
    design = problem.design
    is_sparse = sp.issparse(design.matrix)
    nonzero_count = design.matrix.nnz if is_sparse else dense_row_count * design.p
    row_count = design.p + (design.n if is_sparse else dense_row_count)
    for block in filter(None, [*problem.penalties, problem.constraints]):
        nonzero_count += block.operator.matrix.nnz
        row_count += block.operator.shape[0]
    return nonzero_count, row_count


def check_form_size(problem: ConvexProblem) -> None:
    """Raise InputError if the form of `problem` would exceed the memory limit."""
    limits.check_form_bytes(limits.estimate_form_bytes(*count_nonzeros_and_rows(problem, problem.design.n)))


def build_form(
    problem: ConvexProblem,
    hyperparameters: Hyperparameters,
    parameterization: Parameterization | None = None,
    *,
    loss_unit: float = 1.0,
) -> Form:
    """Return the form of `problem`, as a user would write it.

    The form's loss is `loss_unit` times the canonical loss. Its variable is the canonical
    coefficients unless `parameterization` is passed.
    """
    check_form_size(problem)
    if parameterization is None:
        variable = cp.Variable(problem.design.p, name="coef")
        parameterization = Parameterization(variable, variable)
    b = parameterization.canonical_coef
    y, eta, weights, intercept = parameterization.rows or _build_canonical_rows(problem, b)
    loss = problem.loss.build_expression(y, eta, weights, loss_unit)
    penalties = [_build_penalty(penalty, b) for penalty in problem.penalties]
    constraints = [entry.constraint for entry in _build_linear_constraints(problem, b)]
    constraints += parameterization.constraints
    program, bounds = _build_program(loss, penalties, hyperparameters, constraints)
    return Form(program, parameterization.variable, intercept, loss, penalties, bounds)


def build_split_form(
    problem: Problem, hyperparameters: Hyperparameters
) -> tuple[Form, list[list[RowConstraint]]]:
    """Return a form with the same minimizers and multipliers as `build_form`, and a smaller KKT matrix.

    Also return, for each block, the constraints whose duals give its row duals. A term with lam = 0 has none.
    """
    check_form_size(problem)
    b = cp.Variable(problem.design.p, name="coef")
    y, eta, weights, intercept = _build_canonical_rows(problem, b)
    if isinstance(problem.quadratic, SignalModel):  # expanded, so that CVXPY adds no variable for y - b
        squares = cp.sum_squares(b) if weights is None else weights @ cp.square(b)
        loss = squares / 2 - problem.design.apply_weights(y) @ b
    else:
        loss = problem.loss.build_expression(y, eta, weights, 1.0)
    splits = [
        _split_penalty(penalty, b) if lam != 0 and penalty.operator.shape[0] else (cp.Constant(0.0), [])
        for penalty, lam in zip(problem.penalties, hyperparameters.lam)
    ]
    penalties = [expression for expression, _ in splits]
    row_constraints = [entries for _, entries in splits]
    if problem.constraints is not None:
        row_constraints.append(_build_linear_constraints(problem, b))
    constraints = [entry.constraint for entries in row_constraints for entry in entries]
    program, bounds = _build_program(loss, penalties, hyperparameters, constraints)
    return Form(program, b, intercept, loss, penalties, bounds), row_constraints


def _build_program(
    loss: cp.Expression,
    penalties: list[cp.Expression],
    hyperparameters: Hyperparameters,
    constraints: list[cp.Constraint],
) -> tuple[cp.Problem, list[cp.Constraint | None]]:
    """Return the problem that penalizes or constrains each of `penalties`, and the bound of each term."""
    objective = loss
    bounds: list[cp.Constraint | None] = []
    for expression, lam, radius in zip(penalties, hyperparameters.lam, hyperparameters.radius):
        if radius is None:
            objective = objective + lam * expression
        bounds.append(None if radius is None else expression <= radius)
    constraints = [bound for bound in bounds if bound is not None] + constraints
    return cp.Problem(cp.Minimize(objective), constraints), bounds


def _split_penalty(penalty: Penalty, b: cp.Variable) -> tuple[cp.Expression, list[RowConstraint]]:
    """Return P as a function of a new variable, and the constraints that link that variable to v = D b.

    For an L1 term, |v| is the minimum of s - v over s >= 2 v and s >= 0. That has one copy of D, where
    -t <= v <= t has two, and s is eliminated from the KKT matrix with a positive pivot.
    """
    D = penalty.operator.matrix
    s = cp.Variable(D.shape[0])
    if not isinstance(penalty, L1Penalty):
        return penalty.build_expression(s), [RowConstraint(slice(None), 1, D @ b == s)]
    constraints = [RowConstraint(slice(None), 1, (2 * D) @ b <= s), RowConstraint(slice(None), -1, s >= 0)]
    return cp.sum(s) - D.sum(axis=0) @ b, constraints


def _build_linear_constraints(problem: ConvexProblem, b: cp.Expression) -> list[RowConstraint]:
    if problem.constraints is None:
        return []
    return problem.constraints.build_constraints(_apply_operator(problem.constraints.operator, b))


def build_linear_predictor(
    product: cp.Expression, intercept: cp.Variable | None, offset: Array | None
) -> cp.Expression:
    """Return `product`, which is X b, plus the intercept and the offset if there are any."""
    eta = product if intercept is None else product + intercept
    return eta if offset is None else eta + offset


def _build_canonical_rows(problem: ConvexProblem, b: cp.Expression) -> Rows:
    """Return the uncentered data, so that the intercept is the user's."""
    design = problem.design
    intercept = cp.Variable(name="intercept") if design.has_intercept else None
    product = b if isinstance(design, IdentityDesign) else design.build_unshifted_matrix() @ b
    y = problem.quadratic.y + problem.quadratic.y_mean if problem.y is None else problem.y
    return Rows(y, build_linear_predictor(product, intercept, problem.offset), design.weights, intercept)


def _build_penalty(penalty: Penalty, b: cp.Expression) -> cp.Expression:
    """Return P(D b). Each summand of a sum gets its own D."""
    if not penalty.operator.shape[0]:
        return cp.Constant(0.0)
    if not isinstance(penalty, SumPenalty):
        return penalty.build_expression(_apply_operator(penalty.operator, b))
    return penalty.add_expressions(
        _build_penalty(summand, b) if summand.operator.shape[0] else None for summand in penalty.summands
    )


def _apply_operator(D: Operator, b: cp.Expression) -> cp.Expression:
    """Return D b. A selection of coefficients needs no matrix."""
    if not isinstance(D, SelectionOperator):
        return D.matrix @ b
    selected = b if np.array_equal(D.columns, np.arange(b.size)) else b[D.columns]
    return selected if (D.weights == 1).all() else cp.multiply(D.weights, selected)
