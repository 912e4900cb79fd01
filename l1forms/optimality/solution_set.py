"""The set of all minimizers, which any one optimal iterate and its duals describe exactly.

The fitted values are fixed. A row whose dual is strictly inside its limit is strongly active: it is zero at
every minimizer. A row whose dual is at the limit can move only in the direction of that dual. These
conditions define a polyhedron, which the inactive radii then cut.
"""

from typing import Any

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.basis import Basis, RayBasis, SubsetBasis
from l1forms.linalg.factorization import compute_upper_cholesky, has_small_eigenvalue, replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.spline_face import SplineFace
from l1forms.optimality.face import Face
from l1forms.optimality.group_alignment import (
    MAX_DIRECTION_CHANGE,
    align_groups,
    fix_squared_rows,
    get_group_term_indices,
)
from l1forms.problem.constraints import Constraints, stack_constraints
from l1forms.problem.least_squares import QuadraticModel, SignalModel
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Hyperparameters, Iterate, Problem
from l1forms.problem.row_space import build_spanning_rows
from l1forms.problem.tolerances import ACCEPTABLE_TOLERANCE
from l1forms.utils.arrays import compute_max, make_filled
from l1forms.utils.typing import Array, Matrix

DUAL_LIMIT_TOLERANCE = 1e-13  # relative to lam
MIN_RELATIVE_CURVATURE = 1e-12  # of a squared term, to that of the loss in the same coefficient
# The errors of a group's unit vector.
MAX_UNTESTED_DIRECTION_ERROR = 1e-8  # with a smaller one, a tie would make any factorization ill-conditioned
ALIGNED_DIRECTION_ERROR = 1e-14
DIRECTION_ERROR_MARGIN = 10  # the certificate accepts more than `ACCEPTABLE_TOLERANCE`
MAX_RANK_TEST_COLUMNS = 64
MIN_RELATIVE_PIVOT = 1e-2  # of the Cholesky factor of X'X, for columns that are clearly independent

type ConstraintBlock = tuple[Matrix, Any, Any]  # A, lower, upper


def find_strongly_active_rows(face: Face, dual_errors: list[Array] | None = None) -> list[Array]:
    """Return, for each block, the mask of the rows that are active at every minimizer."""
    iterate = face.iterate
    masks = []
    for index, error_bound in enumerate(dual_errors or _compute_dual_errors(face)):
        block = face.problem.row_blocks[index]
        dual_norms = block.compute_group_norms(iterate.duals[index])
        if isinstance(block, Constraints):
            is_interior = (iterate.subgradients[index] == 0) | (dual_norms > error_bound)
        else:
            is_interior = dual_norms < iterate.lam[index] * (1 - DUAL_LIMIT_TOLERANCE) - error_bound
            is_interior |= face.hyperparameters.radius[index] == 0
            is_interior |= block.get_unbounded_mask()
        masks.append(iterate.active_masks[index] & is_interior)
    return masks


def _compute_dual_errors(face: Face) -> list[Array]:
    """Return, for each block, a bound on the rounding error of the dual of each row's group."""
    duals = face.iterate.duals
    allowance = face.error_bounds.compute_normal_tolerance(ACCEPTABLE_TOLERANCE, duals)
    errors = []
    for block, face_operator, u in zip(face.problem.row_blocks, face.operators, duals):
        D = block.operator
        if isinstance(face_operator, SplineFace):
            dual_scale = block.compute_group_norms(u).max()
            errors.append(
                face.error_bounds.compute_spline_dual_tolerance(
                    ACCEPTABLE_TOLERANCE, face_operator, dual_scale
                )
            )
        else:
            squared_row_scales = block.compute_group_norms(D.abs_matvec(D.abs_rmatvec(np.ones(len(u)))))
            errors.append(block.compute_group_norms(D.abs_matvec(allowance)) / squared_row_scales)
    if face.problem.constraints is not None:  # its duals absorb the errors of the zero groups' duals
        A = face.problem.constraints.operator
        for index in get_group_term_indices(face):
            absorbed = face.problem.operators[index].abs_rmatvec(errors[index] * (duals[index] != 0))
            errors[-1] = errors[-1] + A.abs_matvec(absorbed) / A.abs_matvec(np.ones(A.shape[1])) ** 2
    return errors


def is_provably_unique(face: Face) -> bool:
    """Return whether the objective is strictly convex on the null space of the strongly active rows.

    If the error in the directions of the groups could hide a tie, they are aligned and tested again.
    """
    problem = face.problem
    iterate = face.iterate
    if problem.design.has_full_column_rank or _has_few_independent_columns(problem.quadratic):
        return True
    known_columns = problem.quadratic.independent_columns
    if known_columns is not None and len(known_columns) == problem.design.p:
        return True
    if any(_has_full_curvature(problem, term, lam) for term, lam in zip(problem.penalties, iterate.lam)):
        return True
    dual_errors = _compute_dual_errors(face)
    masks = find_strongly_active_rows(face, dual_errors)
    direction_errors = [
        compute_max(dual_errors[index] * ~iterate.active_masks[index]) / iterate.lam[index]
        for index in get_group_term_indices(face)
    ]
    direction_error = max(direction_errors, default=0.0)
    if direction_error > MAX_DIRECTION_CHANGE:  # the directions are unknown, so only X can exclude a tie
        basis = problem.stack_active_rows(fix_squared_rows(face, masks)).basis
        return (
            basis.shape[1] <= problem.design.n
            and not problem.quadratic.factorize_hessian(basis).is_singular()
        )
    if _is_strictly_convex(face, masks, direction_error):
        return True
    if not direction_error or not _is_strictly_convex(face, masks, 0.0):
        return False
    aligned = align_groups(face, masks, _build_fit_equations(problem, masks))
    return aligned is not None and _is_strictly_convex(aligned, masks, ALIGNED_DIRECTION_ERROR)


def _is_strictly_convex(face: Face, masks: list[Array], direction_error: float) -> bool:
    """Test the null space of the rows `masks`, for any directions of the groups within `direction_error`."""
    problem = face.problem
    iterate = face.iterate
    is_same_face = all(
        np.count_nonzero(a) == np.count_nonzero(b) for a, b in zip(masks, iterate.active_masks)
    )
    basis = None
    if get_group_term_indices(face) or (
        face.get_curved_term_indices() and not (is_same_face and face.is_factorized)
    ):
        basis = _find_zero_curvature_basis(face, masks)
    if basis is None:
        if not is_same_face:
            iterate = Iterate(iterate.coef, iterate.lam, masks, iterate.subgradients, iterate.duals)
            face = Face(problem, face.hyperparameters, iterate)
        if _has_known_independent_columns(face):
            return True
        basis = face.basis
        factorization = face.factorization
    elif basis.shape[1]:
        factorization = problem.quadratic.factorize_hessian(basis)
    else:
        return True
    if factorization.is_singular():
        return False
    if direction_error <= (0.0 if factorization.is_ill_conditioned else MAX_UNTESTED_DIRECTION_ERROR):
        return True
    scales = basis.abs_rmatvec(replace_zeros(problem.design.column_norms))
    return not has_small_eigenvalue(
        factorization.solve, scales, (DIRECTION_ERROR_MARGIN * direction_error) ** 2
    )


def _build_fit_equations(problem: Problem, masks: list[Array]) -> Matrix:
    """Return a sparse E such that E b determines the fitted values while the rows `masks` are fixed."""
    free_columns = np.flatnonzero(np.diff(sp.csr_array(problem.stack_active_rows(masks).basis.matrix).indptr))
    return build_spanning_rows(problem.quadratic, free_columns)


def _has_known_independent_columns(face: Face) -> bool:
    """Return whether the solver has already factorized the Gram matrix of the face's columns."""
    known_columns = face.problem.quadratic.independent_columns
    if known_columns is None or not isinstance(face.basis, SubsetBasis):
        return False
    is_known = np.zeros(face.problem.design.p, bool)
    is_known[known_columns] = True
    return bool(is_known[face.basis.index].all())


def _has_full_curvature(problem: Problem, penalty: StructuredPenalty, lam: float) -> bool:
    """Return whether the term is a sum of squares whose curvature in no coefficient is lost in rounding."""
    D = penalty.operator
    if not (0 < lam < np.inf and penalty.is_quadratic and isinstance(D, SelectionOperator)):
        return False
    curvatures = lam * D.abs_rmatvec(D.abs_matvec(np.ones(D.shape[1])))
    return bool((curvatures > MIN_RELATIVE_CURVATURE * problem.design.column_norms**2).all())


def _has_few_independent_columns(quadratic: QuadraticModel) -> bool:
    """Test the rank of a narrow X by one Cholesky factorization, which costs less than the face's test."""
    design = quadratic.design
    if design.is_sparse or design.p > min(design.n, MAX_RANK_TEST_COLUMNS):
        return False
    if np.count_nonzero(design.column_norms) < design.p:
        return False
    return (
        compute_upper_cholesky(quadratic.gram, min_pivot=MIN_RELATIVE_PIVOT * design.column_norms) is not None
    )


def _find_zero_curvature_basis(face: Face, strongly_active_masks: list[Array]) -> Basis | None:
    """Return the directions in which no penalty has curvature, or None if the structure does not give them.

    They keep the rows of each squared term fixed, and move each group along its own ray.
    """
    problem = face.problem
    iterate = face.iterate
    group_terms = get_group_term_indices(face)
    masks = fix_squared_rows(face, strongly_active_masks)
    is_same_face = all(map(np.array_equal, masks, iterate.active_masks))
    basis = face.basis if is_same_face else problem.stack_active_rows(masks).basis
    if not group_terms:
        return basis
    penalty = problem.penalties[group_terms[0]]
    D = penalty.operator
    if len(group_terms) > 1 or not (isinstance(basis, SubsetBasis) and isinstance(D, SelectionOperator)):
        return None
    assert isinstance(penalty, GroupPenalty)
    p = problem.design.p
    support = (~iterate.active_masks[group_terms[0]]).nonzero()[0]
    grouped_columns = D.columns[support]
    labels = np.arange(p)
    labels[grouped_columns] = p + penalty.group_starts.searchsorted(support, "right")
    rays = make_filled(p, 1.0)
    rays[grouped_columns] = iterate.coef[grouped_columns]
    rows = basis.index[rays[basis.index] != 0]
    rows = rows[labels[rows].argsort(kind="stable")]
    bounded_labels = np.concatenate([[-1], labels[rows], [-2]])
    starts = (bounded_labels[1:] != bounded_labels[:-1]).nonzero()[0]
    return RayBasis(rays[rows], rows, starts, p)


def restrict_to_minimizers(
    face: Face, quadratic: QuadraticModel, extra_constraints: Constraints | None = None
) -> tuple[Problem, Hyperparameters]:
    """Return the problem of minimizing `quadratic` over the minimizers of the face's own problem."""
    problem = face.problem
    radii = face.hyperparameters.radius
    masks = find_strongly_active_rows(face)
    equations = _build_fit_equations(problem, masks)
    face = align_groups(face, masks, equations) or face
    iterate = face.iterate
    coef = iterate.coef
    inactive_terms = []
    blocks: list[ConstraintBlock] = []
    if extra_constraints is not None:
        blocks.append((extra_constraints.operator.matrix, extra_constraints.lower, extra_constraints.upper))
    for index, (block, mask) in enumerate(zip(problem.row_blocks, masks)):
        D = block.operator.matrix
        if isinstance(block, Constraints):
            limits = block.get_active_bounds(iterate.subgradients[index])
            blocks.append((D, np.where(mask, limits, block.lower), np.where(mask, limits, block.upper)))
        elif radii[index] == 0:
            blocks.append((D, 0.0, 0.0))
        elif iterate.lam[index] == 0:
            if radii[index] is not None:
                inactive_terms.append(index)
        elif block.is_quadratic:
            blocks.append((D, D @ coef, D @ coef))
        else:
            blocks += build_complementarity_blocks(face, index, block, mask)
    if not isinstance(
        problem.quadratic, SignalModel
    ):  # a subset of a signal's rows would lose their structure
        variable_mask = ~_find_fixed_columns(equations)
        blocks = [_drop_constant_rows(*block, variable_mask) for block in blocks]
    constraints = stack_constraints([(equations, equations @ coef, equations @ coef), *blocks])
    return (
        Problem(quadratic, tuple(problem.penalties[index] for index in inactive_terms), constraints),
        Hyperparameters((None,) * len(inactive_terms), tuple(radii[index] for index in inactive_terms)),
    )


def compute_affine_basis(problem: Problem) -> Basis:
    """Return the null space of the problem's equality constraints."""
    masks = [np.zeros(penalty.operator.shape[0], bool) for penalty in problem.penalties]
    if problem.constraints is not None:
        masks.append(problem.constraints.lower == problem.constraints.upper)
    return problem.stack_active_rows(masks).basis


def build_complementarity_blocks(
    face: Face, term_index: int, penalty: StructuredPenalty, strongly_active_mask: Array
) -> list[ConstraintBlock]:
    """Return the constraints that keep each row of a term with lam > 0 at zero or in its dual's direction."""
    iterate = face.iterate
    D = penalty.operator.matrix
    dual_directions = penalty.compute_subgradient(iterate.duals[term_index])
    directions = np.where(iterate.active_masks[term_index], dual_directions, iterate.subgradients[term_index])
    directions = directions * ~strongly_active_mask
    blocks: list[ConstraintBlock] = [(D[np.flatnonzero(strongly_active_mask)], 0.0, 0.0)]
    if isinstance(penalty, GroupPenalty):
        blocks.append((penalty.compute_hessian_factor(np.ones(len(directions)), directions) @ D, 0.0, 0.0))
        blocks.append((penalty.build_radial_matrix(directions) @ D, 0.0, np.inf))
    else:
        blocks.append((sp.diags_array(directions) @ D, 0.0, np.inf))
    if face.hyperparameters.radius[term_index] is not None and len(face.problem.row_blocks) > 1:
        norm_gradient = penalty.operator.rmatvec(directions)[None]
        blocks.append((norm_gradient, norm_gradient @ iterate.coef, norm_gradient @ iterate.coef))
    return blocks


def _find_fixed_columns(equations: Matrix) -> Array:
    """Return the mask of the columns that are the only entry of a row of the CSR array `equations`."""
    fixed_mask = np.zeros(equations.shape[1], bool)
    fixed_mask[equations[np.flatnonzero(np.diff(equations.indptr) == 1)].indices] = True
    return fixed_mask


def _drop_constant_rows(A: Matrix, lower: Any, upper: Any, variable_mask: Array) -> ConstraintBlock:
    """Remove the rows of lower <= A b <= upper with no variable column, which could be taken as active."""
    rows = np.flatnonzero(abs(A) @ variable_mask.astype(float))
    return (
        sp.csr_array(A)[rows],
        np.broadcast_to(lower, A.shape[0])[rows],
        np.broadcast_to(upper, A.shape[0])[rows],
    )
