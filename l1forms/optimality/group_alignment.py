"""Directions of groups that are accurate enough to show ties, at any lam.

Two equal groups are tied only if their directions are equal. The gradient of the loss determines a direction
up to its rounding error divided by lam, so at a small lam they would appear independent. For a null direction
v of X, stationarity reads v's = 0, where s = sum D'u over the penalties. That condition does not involve the
loss, and is restored in two steps:

1. With N the null directions within the face, and C = diag(sqrt(lam / ||D_g b||)) D, b moves by the N z for
   which N'(s + C'C N z) = 0. This is a step of iteratively reweighted least squares, and keeps X b.
2. The duals of the zero groups that may become non-zero get the least change for which N's = 0 also holds in
   the null directions that involve those groups.
"""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from l1forms.linalg.factorization import factorize_dense, factorize_sparse, replace_zeros
from l1forms.linalg.operator import scatter_values
from l1forms.optimality.face import Face
from l1forms.optimality.null_conditions import compute_null_basis
from l1forms.problem.problem import Problem
from l1forms.utils.typing import Array, Matrix

MIN_NULL_COMPONENT = 1e-13  # of the largest in a null direction; a smaller one is rounding error
MAX_DIRECTION_CHANGE = 0.1  # of a group's unit vector; a larger change is not a correction of rounding error
MAX_FIXED_ROW_DUAL = 1e-5  # relative to lam; a smaller one is the error of the split between two blocks
MAX_DENSE_ENTRIES = 2e7


def get_group_term_indices(face: Face) -> list[int]:
    """Return the group terms with a positive and finite lam."""
    return [index for index in face.get_curved_term_indices() if face.problem.penalties[index].has_kink]


def fix_squared_rows(face: Face, masks: Sequence[Array]) -> list[Array]:
    """Return `masks` with all the rows of each squared term with lam > 0. All minimizers share those rows."""
    squared_terms = set(face.get_curved_term_indices()).difference(get_group_term_indices(face))
    return [mask | (index in squared_terms) for index, mask in enumerate(masks)]


def align_groups(face: Face, strongly_active_masks: Sequence[Array], equations: Matrix) -> Face | None:
    """Return `face` after both steps, or None if they are too long. `equations` has the null space of X."""
    problem = face.problem
    iterate = face.iterate.copy()
    term_indices = get_group_term_indices(face)
    if not term_indices or problem.design.has_full_column_rank:
        return face
    penalties = [problem.penalties[index] for index in term_indices]
    D = sp.vstack([penalty.operator.matrix for penalty in penalties], "csr")
    boundaries = np.cumsum([penalty.operator.shape[0] for penalty in penalties])[:-1]
    lam = np.concatenate([np.full(len(iterate.duals[index]), iterate.lam[index]) for index in term_indices])
    norms = np.concatenate(
        [
            penalty.compute_group_norms(iterate.compute_rows(problem, index))
            for index, penalty in zip(term_indices, penalties)
        ]
    )
    gradient = problem.add_adjoints(iterate.to_candidate().duals or [], np.zeros(problem.design.p))

    scales = np.sqrt(np.divide(lam, norms, out=np.zeros(len(lam)), where=norms > 0))
    C = sp.diags_array(scales) @ D
    N = _find_null_directions(problem, fix_squared_rows(face, iterate.active_masks), equations, C)
    step = N @ _solve_normal_equations(C @ N, -gradient @ N)
    dual_changes = scales * (C @ step)
    gradient += dual_changes @ D

    weak_mask = np.concatenate([iterate.active_masks[k] & ~strongly_active_masks[k] for k in term_indices])
    if weak_mask.any():
        weak_rows = D[weak_mask.nonzero()[0]]
        masks = _release_overlapping_rows(face, strongly_active_masks, weak_rows)
        N = _find_null_directions(problem, masks, equations, weak_rows)
        images = weak_rows @ N
        corrections = images @ _solve_normal_equations(images, -gradient @ N)
        # A row that another block fixes at 0 must have no part in the direction of its group.
        duals = np.concatenate([iterate.duals[index] for index in term_indices])[weak_mask]
        is_fixed = abs(weak_rows @ problem.stack_active_rows(masks).basis.matrix).sum(axis=1) == 0
        is_noise = is_fixed & (np.abs(duals) < MAX_FIXED_ROW_DUAL * lam[weak_mask])
        dual_changes += scatter_values(np.where(is_noise, -duals, corrections), weak_mask, len(lam))
    if not (np.abs(dual_changes) <= MAX_DIRECTION_CHANGE * lam).all():
        return None

    iterate.coef = iterate.coef + step
    for index, penalty, changes in zip(term_indices, penalties, np.split(dual_changes, boundaries)):
        active_mask = iterate.active_masks[index]
        directions = iterate.subgradients[index] + changes * ~active_mask / iterate.lam[index]
        iterate.subgradients[index] = penalty.compute_subgradient(directions)
        iterate.duals[index] = iterate.duals[index] + changes * active_mask
    return Face(problem, face.hyperparameters, iterate)


def _release_overlapping_rows(
    face: Face, strongly_active_masks: Sequence[Array], rows: Matrix
) -> list[Array]:
    """Return the masks of the fixed rows, without the weakly active ones that share a column with `rows`."""
    column_sums = abs(rows).sum(axis=0)
    blocks = zip(face.problem.operators, face.iterate.active_masks, strongly_active_masks)
    masks = [np.where(D.abs_matvec(column_sums) > 0, strong, active) for D, active, strong in blocks]
    return fix_squared_rows(face, masks)


def _find_null_directions(problem: Problem, masks: Sequence[Array], equations: Matrix, A: Matrix) -> Matrix:
    """Return null directions v of X and of the rows `masks` as columns, scaled to ||A v|| = 1 or omitted."""
    column_scales = replace_zeros(problem.design.column_norms)
    N = sp.csc_array(compute_null_basis(problem, masks, equations).matrix, copy=True)
    if N.shape[1]:
        magnitudes = np.abs(N.data) * column_scales[N.indices]
        maxima = np.maximum.reduceat(magnitudes, N.indptr[:-1]).repeat(np.diff(N.indptr))
        N.data *= magnitudes > MIN_NULL_COMPONENT * maxima
    image_norms = np.sqrt((A @ N).power(2).sum(axis=0))
    kept_mask = image_norms > MIN_NULL_COMPONENT * np.sqrt((abs(A) @ abs(N)).power(2).sum(axis=0))
    return N[:, kept_mask.nonzero()[0]] @ sp.diags_array(1 / image_norms[kept_mask])


def _solve_normal_equations(A: Matrix, rhs: Array) -> Array:
    """Return the x of least norm that minimizes ||A'A x - `rhs`||, for an `A` with columns of norm 1."""
    row_count, column_count = A.shape
    scales = np.ones(column_count)
    if max(row_count, column_count) * column_count <= MAX_DENSE_ENTRIES:
        F = A.toarray()
        factorization = factorize_dense(F.T @ F, scales, lambda: F)
    else:
        factorization = factorize_sparse(A.T @ A, scales)
    if factorization.project_null_space and factorization.is_singular():
        rhs = rhs - factorization.project_null_space(rhs)
    return factorization.solve(rhs)
