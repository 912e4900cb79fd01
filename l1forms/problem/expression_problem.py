"""A problem made of users' own CVXPY expressions, over any variables.

The free entries of all variables form one vector, `argument`, which takes the place of the coefficients. The
expressions are copied with each variable replaced by its part of that vector, so no solve can change a
variable, a parameter or a constraint of the user.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import cvxpy as cp
import numpy as np
import scipy.sparse as sp
from cvxpy.atoms.affine import wraps

from l1forms.errors import InputError
from l1forms.linalg.operators.selection import IdentityOperator
from l1forms.problem.convex_functions import ExpressionPenalty
from l1forms.problem.expressions import format_expression, substitute_variables
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.losses import Loss
from l1forms.problem.problem import ConvexProblem
from l1forms.utils.typing import Array, Matrix
from l1forms.utils.validation import format_value

UNSUPPORTED_ATTRIBUTES = ("boolean", "integer", "complex", "imag", "hermitian")
NO_ROWS = (
    "This feature requires rows of X and y, which a problem from from_cvxpy does not have. "
    "Read fit.get_value(variable), or build a Model with Convex and ConvexLoss."
)


class VariableLayout(NamedTuple):
    """A variable's entries, in row-major order, are `expansion` @ `argument`[`span`]."""

    variable_id: int
    name: str
    shape: tuple[int, ...]
    span: slice
    expansion: Matrix

    def format_names(self) -> list[str]:
        """Return the name of each free entry."""
        if not self.shape:
            return [self.name]
        columns = self.expansion.tocsc()
        cells = zip(*np.unravel_index(columns.indices[columns.indptr[:-1]], self.shape))
        return [f"{self.name}[{', '.join(map(str, cell))}]" for cell in cells]


@dataclass(frozen=True, eq=False, repr=False)
class ExpressionLoss(Loss):
    """A scalar `expression` of the vector `argument`. It is not a sum over rows, so eta is that vector."""

    argument: cp.Variable
    expression: Any

    formula = "loss"

    def __repr__(self) -> str:
        return "a CVXPY expression"

    def build_expression(self, y: Array, eta: Any, weights: Array | None, scale: float) -> Any:
        return scale * substitute_variables(self.expression, [(self.argument, eta)])

    def _reject_rows(self, *_: Any) -> NoReturn:
        raise InputError(NO_ROWS)

    compute_values = compute_derivatives = apply_inverse_link = validate_response = _reject_rows  # type: ignore[assignment]


@dataclass(frozen=True, eq=False, kw_only=True)
class ExpressionProblem(ConvexProblem):
    """A loss, penalties and `expression_constraints` on `loss.argument`. The design is the identity."""

    loss: ExpressionLoss
    expression_constraints: tuple[Any, ...]
    layouts: tuple[VariableLayout, ...]

    def build_constraints(self, x: Any) -> list[Any]:
        """Return the constraints on the CVXPY vector `x`."""
        return [
            substitute_variables(entry, [(self.loss.argument, x)]) for entry in self.expression_constraints
        ]

    def evaluate_expression(self, expression: Any, x: Array) -> Array | float:
        """Return the value of an `expression` of the user's variables, where `argument` is `x`."""
        if not isinstance(expression, cp.Expression):
            raise InputError(
                f"variable must be a CVXPY variable or expression; got {format_value(expression)}."
            )
        layouts = {(layout.variable_id, layout.shape): layout for layout in self.layouts}
        replacements = []
        for variable in expression.variables():
            layout = layouts.get((variable.id, variable.shape))
            if layout is None:
                names = ", ".join(entry.name for entry in self.layouts)
                raise InputError(
                    f"variable is {variable.name()}, which is not in the problem. It has {names}."
                )
            values = (layout.expansion @ x[layout.span]).reshape(layout.shape)
            replacements.append((variable, cp.Constant(values)))
        value = np.array(substitute_variables(expression, replacements).value, float) + 0.0
        return value if value.ndim else float(value)


def build_expression_problem(
    loss: Any, penalties: Sequence[Any], constraints: Sequence[Any]
) -> ExpressionProblem:
    """Copy validated scalar expressions and constraints to a problem in one vector."""
    variables = {
        variable.id: variable for entry in (loss, *penalties, *constraints) for variable in entry.variables()
    }
    if not variables:
        raise InputError(f"loss is {format_expression(loss)}, and no expression has a variable. Add one.")
    layouts = []
    size = 0
    for variable in variables.values():
        expansion = _build_expansion(variable)
        span = slice(size, size + expansion.shape[1])
        layouts.append(VariableLayout(variable.id, variable.name(), variable.shape, span, expansion))
        size = span.stop
    argument = cp.Variable(size, name="x")
    replacements = [
        (variable, _build_replacement(variable, layout, argument))
        for variable, layout in zip(variables.values(), layouts)
    ]
    domain = [constraint for variable in variables.values() for constraint in variable.domain]
    return ExpressionProblem(
        QuadraticModel(sp.eye_array(size, format="csr"), np.zeros(size)),
        tuple(
            ExpressionPenalty(
                IdentityOperator(size),
                f"P{index + 1}" if len(penalties) > 1 else "P",
                argument=argument,
                expression=substitute_variables(penalty, replacements),
            )
            for index, penalty in enumerate(penalties)
        ),
        loss=ExpressionLoss(argument, substitute_variables(loss, replacements)),
        expression_constraints=tuple(
            substitute_variables(entry, replacements) for entry in (*constraints, *domain)
        ),
        layouts=tuple(layouts),
    )


def _is_symmetric(variable: cp.Variable) -> bool:
    return any(variable.attributes[name] for name in ("symmetric", "PSD", "NSD"))


def _build_expansion(variable: cp.Variable) -> Matrix:
    """Return the matrix that maps a variable's free entries to all its entries, in row-major order."""
    for name in UNSUPPORTED_ATTRIBUTES:
        if variable.attributes[name]:
            raise InputError(
                f"The variable {variable.name()} has {name}=True. It must be real and continuous."
            )
    indices = np.arange(variable.size).reshape(variable.shape)
    if variable.attributes["diag"]:
        rows = sources = np.diag(indices)
    elif variable.attributes["sparsity"]:
        rows = sources = indices[tuple(variable.sparse_idx)]
    else:
        rows = indices.ravel()
        sources = np.minimum(indices, indices.T).ravel() if _is_symmetric(variable) else rows
    free_indices, columns = np.unique(sources, return_inverse=True)
    return sp.csr_array((np.ones(len(rows)), (rows, columns)), (variable.size, len(free_indices)))


def _build_replacement(variable: cp.Variable, layout: VariableLayout, argument: cp.Variable) -> Any:
    """Return the variable as an expression of `argument`, with the properties that the DCP rules use."""
    entries = argument[layout.span]
    if entries.size < variable.size:
        entries = layout.expansion @ entries
    expression = entries if variable.ndim else argument[layout.span.start]
    if variable.ndim > 1:
        expression = cp.reshape(entries, variable.shape, order="C")
    if variable.attributes["PSD"]:
        return wraps.psd_wrap(expression)
    if _is_symmetric(variable) or variable.attributes["diag"]:
        return wraps.symmetric_wrap(expression)
    if variable.is_nonneg():
        return wraps.nonneg_wrap(expression)
    return wraps.nonpos_wrap(expression) if variable.is_nonpos() else expression
