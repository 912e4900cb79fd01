"""The degrees of freedom of a polyhedral solution.

Let the columns of N span the directions that keep the tight rows of the constraints, and of the terms with
lam > 0, tight. With the terms' Hessian F'F and the whitened design X, the fitted values have the divergence

    df = trace(X N (N'X'X N + N'F'F N)^+ N'X'),

which is the rank of X N if the terms are piecewise linear. That is the dimension of the face, for any loss.
"""

import numpy as np
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.optimality.conic.program import ParametricProgram
from l1forms.optimality.conic.solution_sets import find_tight_rows, normalize_rows
from l1forms.optimality.conic.solver import ConicSolution
from l1forms.problem.design import DesignMatrix

RANK_TOLERANCE = 1e-10
MAX_VARIABLE_COUNT = 3000  # of a face whose null space is computed by a dense factorization


def compute_face_df(parametric: ParametricProgram, solution: ConicSolution, design: DesignMatrix) -> float:
    """Return df at `solution`. The first primary variables are the coefficients of `design`."""
    row_count = len(parametric.rows.b)
    row_mask = find_tight_rows(solution.program, solution.point)[:row_count]
    row_mask[parametric.loss_rows] = False
    equalities = []
    hessian = sp.csr_array(parametric.loss.P.shape)
    for term, rows, lam in zip(parametric.terms, parametric.term_rows, solution.lam):
        row_mask[rows] &= lam > 0
        if lam == np.inf:
            equalities.append(term.P)
        else:
            hessian = hessian + lam * term.P
    A = normalize_rows(sp.vstack([parametric.rows.A[row_mask], *equalities], "csr"))
    columns = np.union1d(np.arange(design.p), np.append(A.indices, hessian.indices))
    if len(columns) > MAX_VARIABLE_COUNT:
        raise InputError(
            f"df needs a dense factorization over {len(columns):,} variables, and the limit is "
            f"{MAX_VARIABLE_COUNT:,}. Use the built-in terms, or count the distinct values of fit.coef."
        )
    null_space = SparseOperator(A[:, columns]).compute_null_space(np.ones(A.shape[0], bool))
    basis = null_space.basis.matrix.toarray()
    basis[np.abs(basis) <= RANK_TOLERANCE * np.abs(basis).max(axis=0)] = 0.0
    fitted = design.whiten_columns(design.matrix @ basis[: design.p])
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ (hessian[columns][:, columns] @ basis))
    is_curved = eigenvalues > np.finfo(float).eps * len(eigenvalues) * eigenvalues.max(initial=0)
    factor = (eigenvectors[:, is_curved] * np.sqrt(eigenvalues[is_curved])).T
    norms = design.column_norms @ np.abs(basis[: design.p]) + np.linalg.norm(factor, axis=0)
    stacked = np.vstack([fitted, factor]) / np.where(norms > 0, norms, 1.0)
    left_vectors, singular_values, _ = np.linalg.svd(stacked, full_matrices=False)
    range_basis = left_vectors[: design.n, singular_values > RANK_TOLERANCE]
    return float(np.sum(range_basis**2) if is_curved.any() else range_basis.shape[1])
