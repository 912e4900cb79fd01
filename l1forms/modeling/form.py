"""A model as a CVXPY problem on the user's own data and coefficients, with a name for each array."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import cvxpy as cp
import numpy as np
import scipy.sparse as sp

from l1forms.linalg.operator import Operator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.terms import Term, TermSum
from l1forms.problem import cvxpy_form
from l1forms.problem.cvxpy_form import Form, Parameterization, Rows
from l1forms.problem.losses import SquaredLoss
from l1forms.problem.penalty_sum import expand_sums
from l1forms.problem.printing.forms import Notation
from l1forms.problem.printing.symbols import Symbol
from l1forms.problem.problem import ConvexProblem, Hyperparameters
from l1forms.utils.typing import Array, Matrix


def build_user_form(canonical: CanonicalModel, terms: Sequence[Term], parameters: Hyperparameters) -> Form:
    """Return the form of the model with these `terms`, at the user's `parameters`."""
    columns = canonical.columns
    problem = canonical.convex_problem
    penalties = tuple(
        term.bind_summands(columns) if isinstance(term, TermSum) else penalty
        for term, penalty in zip(terms, problem.penalties)
    )
    problem = replace(problem, penalties=penalties)
    cvxpy_form.check_form_size(problem)

    coef = cp.Variable(columns.count, name="coef")
    free_coef = coef if columns.source_indices is None else coef[columns.kept_indices]
    scale = None if columns.scale is None else columns.scale[columns.kept_indices]
    b = free_coef if scale is None else cp.multiply(scale, free_coef)
    X = None if columns.axis else _restore_units(problem.design.build_unshifted_matrix(), scale)
    intercept = cp.Variable(name="intercept") if problem.design.has_intercept else None
    eta = cvxpy_form.build_linear_predictor(coef if X is None else X @ free_coef, intercept, canonical.offset)
    weights = problem.design.weights if columns.aggregated_rows is None else columns.aggregated_rows.weights
    assert canonical.response is not None
    rows = Rows(canonical.response, eta, weights, intercept)
    form = cvxpy_form.build_form(
        problem,
        parameters,
        Parameterization(coef, b, columns.build_tie_constraints(coef), rows),
        loss_unit=canonical.loss_unit,
    )

    arrays = [("X", "X", X), ("offset", "o", canonical.offset), ("scale", "s", scale)]
    symbols = [
        *_iter_response_symbols(rows.y, weights),
        *(Symbol(name, latex, value) for name, latex, value in arrays if value is not None),
        *_iter_operator_symbols(problem),
    ]
    subexpressions = [("b", "b", b)] if X is not None and penalties else []
    if not isinstance(problem.loss, SquaredLoss):
        subexpressions.append(("eta", r"\eta", eta))
    weight_sum = None
    if canonical.loss.is_averaged:
        code = "len(y)" if weights is None else "weights.sum()"
        weight_sum = Symbol(code, "n", np.array(problem.design.weight_sum))
    return replace(form, notation=Notation(symbols, subexpressions, weight_sum))


def _restore_units(X: Matrix, scale: Array | None) -> Matrix:
    """Return the columns of X before they were divided by `scale`."""
    if scale is None:
        return X
    return X @ sp.diags_array(scale) if sp.issparse(X) else X * scale


def _iter_response_symbols(y: Array, weights: Array | None) -> Iterator[Symbol]:
    """Yield y, the row weights, and the functions of them that the built-in losses use."""
    yield Symbol("y", "y", y)
    subsets = [("y", "y", y)]
    if weights is not None:
        yield Symbol("weights", "w", weights)
        yield Symbol("np.sqrt(weights)", r"\sqrt{w}", np.sqrt(weights))
        rows = np.flatnonzero(weights)
        if len(rows) < len(y):
            yield Symbol("observed", "O", rows)
            yield Symbol("y[observed]", "y_O", y[rows])
            yield Symbol("weights[observed]", "w_O", weights[rows])
            subsets.append(("y[observed]", "y_O", y[rows]))
    for code, latex, values in subsets:
        yield Symbol(f"np.sign({code})", rf"\operatorname{{sign}}({latex})", np.sign(values))
        if (values > 0).all():
            yield Symbol(f"np.log({code})", rf"\log({latex})", np.log(values))


def _iter_operator_symbols(problem: ConvexProblem) -> Iterator[Symbol]:
    """Yield the matrix or the weights of each penalty, numbered if there are several, and A."""
    operators = [penalty.operator for penalty in expand_sums(problem.penalties)]
    selections = [D for D in operators if isinstance(D, SelectionOperator)]
    matrices: list[Operator] = [D for D in operators if not isinstance(D, SelectionOperator)]
    yield from _number_symbols("D", "D", [D.matrix for D in matrices])
    yield from _number_symbols(
        "penalty_weights", r"\omega", [D.weights for D in selections if (D.weights != 1).any()]
    )
    if problem.constraints is not None:
        A = problem.constraints.operator
        yield Symbol("a", "a", A.weights) if isinstance(A, SelectionOperator) else Symbol("A", "A", A.matrix)


def _number_symbols(name: str, latex: str, values: Sequence[Matrix]) -> list[Symbol]:
    if len(values) == 1:
        return [Symbol(name, latex, values[0])]
    return [
        Symbol(f"{name}{number}", f"{latex}_{{{number}}}", value) for number, value in enumerate(values, 1)
    ]
