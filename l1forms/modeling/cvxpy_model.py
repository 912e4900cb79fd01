"""A model from users' own CVXPY expressions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import cvxpy as cp

from l1forms.errors import InputError
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.data.coefficient_map import CoefficientMap
from l1forms.modeling.model import Model
from l1forms.modeling.summary import format_objective
from l1forms.problem.cvxpy_form import Form, Parameterization, Rows, build_form
from l1forms.problem.expression_problem import NO_ROWS, ExpressionProblem, build_expression_problem
from l1forms.problem.expressions import format_expression, validate_expression, validate_leaves
from l1forms.problem.losses import LossScale
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import PerTerm
from l1forms.utils.validation import format_value


@dataclass(frozen=True, eq=False)
class _EntryMap(CoefficientMap):
    """The free entries of the variables, which are the model's coefficients."""

    entry_names: tuple[str, ...] = ()

    def get_name(self, coef_index: int) -> str:
        return self.entry_names[coef_index]


class CvxpyModel(Model):
    """The result of `from_cvxpy`. Its coefficients are the free entries of the variables, as in `names`.

    Examples
    --------
    >>> import cvxpy as cp
    >>> x = cp.Variable(2, name="x")
    >>> lf.from_cvxpy(cp.sum_squares(x - 1), cp.norm1(x))
    CvxpyModel(minimize loss + lam P; variables: x; constraints: 0)
    """

    def __init__(self, problem: ExpressionProblem) -> None:
        self._problem = problem
        self.terms = ()
        names = tuple(name for layout in problem.layouts for name in layout.format_names())
        self.canonical = CanonicalModel(problem, _EntryMap(len(names), entry_names=names), LossScale.HALF_SUM)

    def form(self, *, lam: PerTerm | None = None, radius: PerTerm | None = None) -> Form:
        """Build the plain CVXPY problem, in a new variable that holds the entries in `names`.

        Parameters
        ----------
        lam, radius : float or sequence of (float or None), optional
            As in `solve`: one of the two for each penalty.

        Returns
        -------
        Form
            The `cvxpy.Problem`, with its variable, expressions and constraints.

        Examples
        --------
        >>> import cvxpy as cp
        >>> x = cp.Variable(2)
        >>> lf.from_cvxpy(cp.sum_squares(x - 1), cp.norm1(x)).form(radius=1).coef.shape
        (2,)
        """
        coef = cp.Variable(len(self.names), name="coef")
        rows = Rows(self._problem.quadratic.y, coef, None, None)
        parameterization = Parameterization(coef, coef, self._problem.build_constraints(coef), rows)
        return build_form(self._problem, self.canonical.validate_parameters(lam, radius), parameterization)

    def with_adaptive_weights(self, gamma: float = 1.0) -> NoReturn:
        """Raise InputError: the penalties have no rows to weight."""
        raise InputError(NO_ROWS)

    def __repr__(self) -> str:
        problem = self._problem
        names = ", ".join(layout.name for layout in problem.layouts)
        objective = format_objective(self.canonical, [False] * len(problem.penalties))
        constraint_count = len(problem.expression_constraints)
        return f"CvxpyModel({objective}; variables: {names}; constraints: {constraint_count})"


@show_progress("Preparing the problem", None)
def from_cvxpy(
    loss: cp.Expression,
    penalty: cp.Expression | Sequence[cp.Expression],
    constraints: cp.Constraint | Sequence[cp.Constraint] = (),
) -> CvxpyModel:
    """Build a model from CVXPY expressions over any real variables, matrices included.

    The expressions are copied, with the current value of each parameter. Solving changes no variable.

    Parameters
    ----------
    loss : cvxpy.Expression
        A convex scalar. It is used as given, without averaging.
    penalty : cvxpy.Expression or sequence of them
        A convex scalar, which is penalized or constrained when the model is solved. A list has several terms.
    constraints : cvxpy.Constraint or sequence of them, optional
        Convex constraints that hold in both forms.

    Returns
    -------
    Model
        A model with `solve`, `path`, `lam_max` and `radius_max`, for `verify` and the path plots. Read a
        solution with `Fit.get_value`.

    Examples
    --------
    >>> import cvxpy as cp
    >>> B = cp.Variable((2, 2))
    >>> problem = lf.from_cvxpy(cp.sum_squares(B - np.diag([4, 1])) / 2, cp.normNuc(B))
    >>> fit = problem.solve(radius=2)
    >>> round(fit.lam, 4), fit.get_value(B).round(4) + 0.0
    (2.0, array([[2., 0.],
           [0., 0.]]))
    """
    if isinstance(penalty, list | tuple):
        penalties = [validate_expression(f"penalty[{index}]", entry) for index, entry in enumerate(penalty)]
    else:
        penalties = [validate_expression("penalty", penalty)]
    constraints = list(constraints) if isinstance(constraints, list | tuple) else [constraints]
    for index, constraint in enumerate(constraints):
        _validate_constraint(f"constraints[{index}]", constraint)
    return CvxpyModel(build_expression_problem(validate_expression("loss", loss), penalties, constraints))


def _validate_constraint(name: str, constraint: object) -> None:
    if not isinstance(constraint, cp.Constraint):
        raise InputError(
            f"{name} must be a CVXPY constraint, such as x >= 0; got {format_value(constraint)}."
        )
    if not constraint.is_dcp() or isinstance(constraint, cp.FiniteSet):
        raise InputError(
            f"{name} is {format_expression(constraint)}, which is not convex by CVXPY's rules (DCP). "
            "Write it as convex <= concave, or affine == affine."
        )
    validate_leaves(name, constraint)
