"""The optimality conditions along the null space of X, for a model with one curved term.

For a null direction v of X, stationarity reads lam v'∇P = 0. As lam approaches 0 this condition and its
curvature fall below the rounding error of the loss, and Newton's method moves along v at random. The
condition h = v'∇P = 0 is the same for every lam > 0, and at lam = 0 it selects the least norm. Adding
||S h||²/2 to the objective therefore leaves the solution unchanged, and a diagonal S on the scale of the data
makes the Hessian regular.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.stacked import StackedOperator
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.problem import Iterate, Problem
from l1forms.problem.row_space import build_spanning_rows, can_analyze_columns
from l1forms.utils.typing import Array, Matrix

MIN_RELATIVE_CURVATURE = 1e-12  # of P along a null direction, against the same sum without cancellation
MAX_RELATIVE_STEP = 0.5  # of a group's length; Newton's method on a norm diverges with longer steps


class NullConditions(NamedTuple):
    """S h = 0, linearized at one iterate on a face."""

    images: Matrix  # D v, with a row for each null direction v
    scale: Array  # the diagonal of S
    jacobian: Matrix  # of S h, in the face's coordinates
    limit: Array  # on each |h|, which bounds the step

    def compute_gradient(self, subgradient: Array) -> Array:
        """Return the gradient of ||S h||²/2, where P has the gradient `subgradient` in its rows."""
        return self.scale * (self.images @ subgradient).clip(-self.limit, self.limit) @ self.jacobian


def find_null_directions(problem: Problem, iterate: Iterate) -> Matrix | None:
    """Return rows that span the null space of X within the face, or None if it is trivial or too costly."""
    quadratic = problem.quadratic
    if (
        isinstance(quadratic, SignalModel)
        or quadratic.design.has_full_column_rank
        or not can_analyze_columns(quadratic, quadratic.design.p)
    ):
        return None
    equations = build_spanning_rows(quadratic, np.arange(quadratic.design.p))
    if not equations.count_nonzero() or equations.shape[0] == equations.nnz == quadratic.design.p:
        return None
    basis = compute_null_basis(problem, iterate.active_masks, equations)
    return sp.csr_array(basis.matrix.T) if basis.shape[1] else None


def compute_null_basis(problem: Problem, active_masks: Sequence[Array], equations: Matrix) -> Basis:
    """Return the joint null space of the active rows and of `equations`."""
    equations = to_canonical_csr(equations)
    equations = equations[np.flatnonzero(np.diff(equations.indptr))]
    if not equations.shape[0]:
        return StackedOperator(problem.design.p, problem.operators, active_masks).basis
    operators = [*problem.operators, detect_operator(equations)]
    masks = [*active_masks, np.ones(equations.shape[0], bool)]
    return StackedOperator(problem.design.p, operators, masks).basis


def linearize_null_conditions(
    problem: Problem, iterate: Iterate, basis: Basis, directions: Matrix, hessian_factor: Matrix
) -> NullConditions | None:
    """Return the conditions for the `directions` in which P has curvature C'C, for this factor C."""
    (penalty,) = problem.penalties
    curvatures = (directions @ hessian_factor.T).power(2).sum(axis=1)
    uncancelled = (abs(directions) @ abs(hessian_factor).T).power(2).sum(axis=1)
    curved_indices = np.flatnonzero(curvatures > MIN_RELATIVE_CURVATURE * uncancelled)
    if not len(curved_indices):
        return None
    directions = directions[curved_indices]
    images = directions @ penalty.operator.matrix.T
    jacobian = sp.csr_array(basis.restrict_columns(directions @ hessian_factor.T @ hessian_factor))
    norms = basis.abs_rmatvec(replace_zeros(problem.design.column_norms))
    scale = 1 / abs(jacobian @ sp.diags_array(1 / norms)).max(axis=1).toarray()
    limit = np.full(len(curved_indices), np.inf)
    if penalty.has_kink:
        group_norms = replace_zeros(penalty.compute_group_norms(iterate.compute_rows(problem, 0)))
        limit = MAX_RELATIVE_STEP * curvatures[curved_indices] / np.sqrt(images.power(2) @ group_norms**-2)
    return NullConditions(images, scale, sp.diags_array(scale) @ jacobian, limit)
