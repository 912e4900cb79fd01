"""Directions in which a smooth loss decreases forever, so that it has no minimizer.

Let s_i be the sign in which the loss of row i keeps decreasing: -1 for a count or a class of 0, 1 for a class
of 1, and 0 for any other row. There is no minimizer exactly if some change (dc, d) of the intercept and the
coefficients, with e = dc + X d, satisfies

    s_i e_i >= 0 where s_i != 0,    e_i = 0 where s_i = 0,    sum s_i e_i = 1,

while D d = 0 for each term with a lam > 0 or a radius, and d is a recession direction of the constraints.

The linear program takes the d of least scaled L1 norm, so that few columns are named. It starts with few
rows, and adds those that its solution violates.

Reference: Albert and Anderson (1984), "On the existence of maximum likelihood estimates in logistic
regression models", Biometrika 71(1).
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError, SolveError
from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.stacked import StackedOperator
from l1forms.optimality.certificate import CERTIFICATE_TOLERANCE
from l1forms.optimality.newton.objective import Point, SmoothObjective
from l1forms.optimality.newton.quadratic import divide_or_zero
from l1forms.optimality.optimum import NoMinimizerError
from l1forms.problem.problem import ConvexProblem
from l1forms.utils.typing import Array, Matrix

MIN_SLOPE_FRACTION = 1e-7  # of the typical l'; a row with less may be on its way to infinity
VIOLATION_TOLERANCE = 1e-9  # relative to the largest change of eta
MIN_ADDED_ROWS = 200  # in one round of the linear program
MAX_NAMED_COLUMNS = 8
MIN_NAMED_FRACTION = 1e-7  # of the largest scaled entry of a direction


class SeparationError(NoMinimizerError):
    """The loss has no minimizer at the given lam and radius."""


class NegligibleMultiplierError(InputError, SolveError):
    """Only a multiplier within rounding error of 0 keeps the coefficients finite.

    A minimizer exists, so a search over lam or the radius handles this as a fit that was not certified.
    """


def has_vanishing_slopes(objective: SmoothObjective, point: Point) -> bool:
    """Return whether a fitted value is at its limit. If not, the gradient proves that Q has a minimum."""
    if not objective.loss.has_likelihood:
        return False
    total = 0.0
    min_slope = np.inf  # of the rows whose loss has no minimizer
    weights = objective.design.weights
    for rows in objective.chunks:
        slopes = np.abs(objective.get_derivatives(point, rows)[0])
        total += slopes.sum() + objective.apply_weights(objective.y[rows], rows).sum()
        has_limit = objective.loss.compute_recession_signs(objective.y[rows]) != 0
        if weights is not None:
            has_limit &= weights[rows] > 0
            slopes = divide_or_zero(slopes, weights[rows])
        min_slope = np.where(has_limit, slopes, np.inf).min(initial=min_slope)
    return min_slope < MIN_SLOPE_FRACTION * max(total / objective.design.weight_sum, CERTIFICATE_TOLERANCE)


def find_separating_direction(
    problem: ConvexProblem, objective: SmoothObjective, term_indices: Sequence[int]
) -> Array | None:
    """Return a direction d that the terms `term_indices` do not see, or None if the loss has a minimizer."""
    design = objective.design
    is_observed = design.explicit_weights > 0
    signs = objective.loss.compute_recession_signs(objective.y) * is_observed
    if not signs.any():
        return None
    if design.has_intercept and abs(signs.sum(dtype=int)) == np.count_nonzero(is_observed):
        return np.zeros(design.p)
    operators = [problem.penalties[index].operator for index in term_indices]
    row_masks = [np.ones(operator.shape[0], bool) for operator in operators]
    cone_rows = sp.csr_array((0, design.p))  # C d <= 0
    if (constraints := problem.constraints) is not None:
        has_lower = np.isfinite(constraints.lower)
        has_upper = np.isfinite(constraints.upper)
        operators.append(constraints.operator)
        row_masks.append(has_lower & has_upper)
        sides = has_upper.astype(float) - has_lower
        cone_rows = (sp.diags_array(sides) @ constraints.operator.matrix)[np.flatnonzero(sides)]
    basis = StackedOperator(design.p, operators, row_masks).basis
    if not basis.shape[1]:
        return None
    z = _Cone(objective, basis, signs, cone_rows).find_direction()
    if z is None:
        return None
    direction = basis.matvec(z)
    sizes = np.abs(direction) * replace_zeros(design.column_norms)
    return direction * (sizes > MIN_NAMED_FRACTION * sizes.max())


def make_separation_error(
    problem: ConvexProblem, objective: SmoothObjective, direction: Array, has_free_term: bool
) -> SeparationError:
    """Return the error that names the columns of `direction`. `has_free_term` means some lam is 0."""
    loss = objective.loss
    if not direction.any():
        return SeparationError(
            f"y is {objective.y[objective.design.explicit_weights.argmax()]:g} in every row of positive "
            f"weight, so loss={loss!r} has no minimizer: the intercept would be infinite. "
            "Pass rows with other values of y."
        )
    fix = "Pass lam > 0 or a radius" if has_free_term else "Penalize or bound these coefficients"
    return SeparationError(
        f"{_describe_separation(problem, objective, direction)}. {fix}, or drop or merge these columns."
    )


def make_multiplier_error(
    problem: ConvexProblem, objective: SmoothObjective, direction: Array
) -> NegligibleMultiplierError:
    """Return the error for a lam or a radius that limits `direction` too weakly for float64."""
    return NegligibleMultiplierError(
        f"{_describe_separation(problem, objective, direction)}. At this lam or radius, the multiplier that "
        "keeps them finite is within rounding error of 0. Use a larger lam or a smaller radius."
    )


def _describe_separation(problem: ConvexProblem, objective: SmoothObjective, direction: Array) -> str:
    loss = objective.loss
    if problem.name_columns is None:
        names: Sequence[str] = [f"b[{index}]" for index in np.flatnonzero(direction)]
    else:
        names = problem.name_columns(direction)
    listing = ", ".join(f"{name!r:.60}" for name in names[:MAX_NAMED_COLUMNS])
    if len(names) > MAX_NAMED_COLUMNS:
        listing += f" and {len(names) - MAX_NAMED_COLUMNS} more"
    cause = "the classes are separated" if loss.is_binary else "rows with y = 0 are separated from the others"
    return (
        f"loss={loss!r} has no minimizer: {cause} by {listing}, whose unpenalized coefficients would be "
        "infinite"
    )


class _Cone:
    """The conditions on the coordinates z of d = N z, followed by dc if there is an intercept."""

    def __init__(self, objective: SmoothObjective, basis: Basis, signs: Array, cone_rows: Matrix) -> None:
        design = objective.design
        rows = np.flatnonzero(design.explicit_weights)
        columns = basis.restrict_columns(design.matrix)
        self.columns = columns if len(rows) == design.n else columns[rows]
        self.signs = signs[rows].astype(float)
        self.has_intercept = design.has_intercept
        self.cone_rows = sp.csr_array(basis.restrict_columns(cone_rows))
        self.shift = basis.rmatvec(design.shift)
        self.scales = replace_zeros(basis.abs_rmatvec(design.column_norms) / np.sqrt(design.weight_sum))

    def find_direction(self) -> Array | None:
        z = self._find_single_columns()
        if z is None and self.columns.shape[1] + self.has_intercept >= len(self.signs):
            z = self._interpolate_signs()
        return self._solve_linear_program() if z is None else z

    def _find_single_columns(self) -> Array | None:
        """Return the sum of the coordinate directions that separate alone, such as levels with no claims."""
        magnitudes = abs(self.columns).sum(axis=0)
        signed_sums = self.signs @ self.columns
        z = np.sign(signed_sums) * (np.abs(signed_sums) >= (1 - 1e-13) * magnitudes) / self.scales
        if self.cone_rows.shape[0]:
            z *= (self.cone_rows * z).maximum(0).sum(axis=0) == 0
        z *= self.shift == 0
        return z if self._is_separating(z, 0.0) else None

    def _interpolate_signs(self) -> Array | None:
        """Solve e = s by least squares, which succeeds if the rows are independent."""
        from scipy.sparse.linalg import LinearOperator, lsqr

        def multiply(v: Array) -> Array:
            return self.columns @ (v[:-1] / self.scales) + self.has_intercept * v[-1]

        def multiply_transposed(u: Array) -> Array:
            return np.append(u @ self.columns / self.scales, self.has_intercept * u.sum())

        shape = len(self.signs), len(self.scales) + 1
        operator = LinearOperator(shape, multiply, multiply_transposed, dtype=float)
        solution = lsqr(operator, self.signs, atol=1e-14, btol=1e-14, iter_lim=2 * min(shape) + 20)[0]
        z = solution[:-1] / self.scales
        return z if self._is_separating(z, solution[-1]) else None

    def _compute_violations(self, z: Array, intercept: float) -> Array:
        """Return each row's violation, relative to the largest change of eta."""
        changes = self.columns @ z + intercept
        violations = np.where(self.signs == 0, np.abs(changes), -self.signs * changes)
        return violations / (np.abs(changes).max() or 1.0)

    def _is_separating(self, z: Array, intercept: float) -> bool:
        violations = self._compute_violations(z, intercept)
        is_feasible = (self.cone_rows @ z <= VIOLATION_TOLERANCE * (abs(self.cone_rows) @ np.abs(z))).all()
        return bool(is_feasible and violations.max() <= VIOLATION_TOLERANCE and violations.min() < 0)

    def _solve_linear_program(self) -> Array | None:
        row_count, column_count = self.columns.shape
        added_count = max(MIN_ADDED_ROWS, 2 * column_count)
        is_selected = np.zeros(row_count, bool)
        is_selected[:: 1 + row_count // added_count] = True
        while (solution := self._solve_on_rows(np.flatnonzero(is_selected))) is not None:
            violations = self._compute_violations(*solution) * ~is_selected
            violated_rows = np.flatnonzero(violations > VIOLATION_TOLERANCE)
            if not len(violated_rows):
                return solution[0] if self._is_separating(*solution) else None
            is_selected[violated_rows[np.argsort(-violations[violated_rows])[:added_count]]] = True
        return None

    def _solve_on_rows(self, rows: Array) -> tuple[Array, float] | None:
        """Return z and dc with the conditions of `rows` only, or None if they are infeasible."""
        from scipy.optimize import linprog

        def split_variables(A: Matrix, intercept_column: Array) -> Matrix:
            scaled = sp.csr_array(A) @ sp.diags_array(1 / self.scales)
            return sp.hstack([scaled, -scaled, sp.csr_array(intercept_column[:, None])], "csr")

        signs = self.signs[rows]
        changes = split_variables(self.columns[rows], np.ones(len(rows)))
        total = split_variables((self.signs @ self.columns)[None], self.signs.sum(keepdims=True))
        cone = split_variables(self.cone_rows, np.zeros(self.cone_rows.shape[0]))
        cone = sp.diags_array(1 / replace_zeros(abs(cone).sum(axis=1))) @ cone
        inequalities = sp.vstack([(sp.diags_array(-signs) @ changes)[np.flatnonzero(signs)], cone])
        equalities = sp.vstack([total, changes[np.flatnonzero(signs == 0)]])
        column_count = len(self.scales)
        result = linprog(
            np.append(np.ones(2 * column_count), 0.0),
            A_ub=inequalities,
            b_ub=np.zeros(inequalities.shape[0]),
            A_eq=equalities,
            b_eq=np.append(np.sqrt(len(self.signs)), np.zeros(equalities.shape[0] - 1)),
            bounds=[(0, None)] * (2 * column_count) + [(None, None) if self.has_intercept else (0, 0)],
            method="highs-ds",
            options={"primal_feasibility_tolerance": VIOLATION_TOLERANCE / 10},
        )
        if result.x is None:
            return None
        return (result.x[:column_count] - result.x[column_count:-1]) / self.scales, float(result.x[-1])
