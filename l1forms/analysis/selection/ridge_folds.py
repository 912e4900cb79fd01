"""The held-out errors of a ridge in every fold, from one decomposition of all rows.

Let M be I minus the hat matrix of the whitened rows. The fit without the rows T has the residuals

    r_T = (M_TT)⁻¹ (M y)_T.

For A = X E^(-1/2), with A A' = U diag(s) U', M has the eigenvalues 2 lam / (s + 2 lam) on U, 0 on the
intercept's column, and 1 on any other direction. Each fold must have the columns of the full model, so
standardization and adaptive weights are excluded.

Reference: An, Liu and Venkatesh (2007), "Fast cross-validation algorithms for least squares support vector
machine and kernel ridge regression", Pattern Recognition 40(8).
"""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import eigh, svd

from l1forms.analysis.selection.fold_errors import MAX_BATCH_ENTRIES, FoldErrors
from l1forms.analysis.selection.folds import HeldOutRows
from l1forms.analysis.selection.grids import Grid
from l1forms.analysis.selection.scoring import Scoring
from l1forms.analysis.selection.splits import Split
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.paths.batch.squared import MAX_DIMENSION, compute_ridge_row_gram, find_ridge_diagonal
from l1forms.paths.grid import PATH_SOLVER_NAMES
from l1forms.problem.problem import Problem
from l1forms.utils.typing import Array

MAX_CONDITION = 1e6  # of the matrix that is decomposed, after the shift by lam
MIN_EIGENVALUE = 1e-3  # of M_TT for a tall X, where it is computed by subtraction from I
MAX_TALL_ENTRIES = 20_000_000  # of U
FOLD_OVERHEAD = 2e7  # the flops that take as long as building the model of a fold


def score_ridge_folds(
    canonical: CanonicalModel, grid: Grid, splits: Sequence[Split], scoring: Scoring, solver: str
) -> list[FoldErrors | None]:
    """Return the errors of each fold, or None where its own solve is faster, more accurate, or required."""
    problem = canonical.convex_problem
    unsolved: list[FoldErrors | None] = [None] * len(splits)
    if canonical.columns.scale is not None or canonical.adaptive_weighting is not None:
        return unsolved
    if not isinstance(problem, Problem) or solver not in PATH_SOLVER_NAMES or grid.over != "lam":
        return unsolved
    design = problem.design
    diagonal = find_ridge_diagonal(problem)
    if diagonal is None or not design.explicit_weights.all() or not 0 < grid.axes[0].min() < np.inf:
        return unsolved
    rank = min(design.n, design.p)
    (lams,) = grid.axes
    if rank > MAX_DIMENSION or design.n * rank > MAX_TALL_ENTRIES:
        return unsolved
    test_size = max(len(test) for _, test in splits)
    flops = len(lams) * test_size**2 * (rank + test_size) + 10 * design.n * rank**2 / len(splits)
    if flops > FOLD_OVERHEAD + 3 * rank**2 * design.p:
        return unsolved
    operator = _ResidualOperator(problem, diagonal)
    results = unsolved.copy()
    for index, (train, test) in enumerate(splits):
        if (np.bincount(np.concatenate([train, test]), minlength=design.n) != 1).any():
            continue
        shifts = lams / canonical.loss.compute_factor(float(design.explicit_weights[train].sum()))
        if (residuals := operator.compute_residuals(test, shifts)) is not None:
            rows = HeldOutRows(canonical, test)
            results[index] = FoldErrors(rows.score_predictors(rows.y - residuals, scoring))
    return results


class _ResidualOperator:
    """M = `basis` diag(f) `basis`', plus the centering matrix if X is tall."""

    def __init__(self, problem: Problem, diagonal: Array) -> None:
        design = problem.design
        self._sqrt_weights = design.sqrt_weights
        self._y = design.sqrt_weights * problem.quadratic.y
        self._is_tall = design.n > design.p + design.has_intercept
        intercept = design.sqrt_weights / np.sqrt(design.weight_sum)
        if self._is_tall:
            A = design.whiten_columns(design.matrix) / np.sqrt(diagonal)
            self._basis, singular_values, _ = svd(A, full_matrices=False, check_finite=False)
            self._spectrum = singular_values**2
            self._intercept = intercept * design.has_intercept
        else:
            K = compute_ridge_row_gram(problem, diagonal)
            if design.has_intercept:  # a negative eigenvalue separates its column from the others
                K -= (K.diagonal().mean() or 1.0) * np.outer(intercept, intercept)
            spectrum, basis = eigh(K, driver="evd", check_finite=False)
            first_index = int(design.has_intercept)
            self._spectrum = np.maximum(spectrum[first_index:], 0.0)
            self._basis = np.ascontiguousarray(basis[:, first_index:])
        self._coordinates = self._y @ self._basis

    def compute_residuals(self, test: Array, shifts: Array) -> Array | None:
        """Return r_T for each of the decreasing `shifts` = 2 lam, or None if it would be inaccurate."""
        spectrum = self._spectrum
        condition = (spectrum.max() + shifts[-1]) / (spectrum.min() + shifts[-1])
        if not condition <= MAX_CONDITION ** (1 + self._is_tall):  # an SVD has the square root of it
            return None
        rows = self._basis[test]
        residuals = np.empty((len(shifts), len(test)))
        batch_size = 1 + MAX_BATCH_ENTRIES // (len(test) * max(rows.shape))
        for start in range(0, len(shifts), batch_size):
            batch = shifts[start : start + batch_size, None]
            factors = (-spectrum if self._is_tall else batch) / (spectrum + batch)
            scaled_rows = (factors[:, None] * rows).reshape(-1, len(spectrum))
            blocks = (scaled_rows @ rows.T).reshape(len(batch), len(test), -1)
            products = (factors * self._coordinates) @ rows.T
            if self._is_tall:
                blocks += np.eye(len(test)) - np.outer(self._intercept[test], self._intercept[test])
                products += self._y[test]
                if np.linalg.eigvalsh(blocks[-1])[0] < MIN_EIGENVALUE:
                    return None
            residuals[start : start + batch_size] = np.linalg.solve(blocks, products[..., None])[..., 0]
        return residuals / self._sqrt_weights[test]
