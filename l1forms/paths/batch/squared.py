"""A grid for one squared term, from one decomposition, or banded factorizations.

The minimizer solves (G + 2 lam D'D) b = c, for G = X'X and c = X'y. The generalized eigenvectors V of G and
G + r D'D diagonalize both matrices, so that

    b = V diag(1 / (g + 2 lam d)) V'c,    g = diag(V'G V),    d = diag(V'D'D V).

For a ridge, where D'D is a positive diagonal matrix E, lam only shifts the eigenvalues of A'A, with
A = X E^(-1/2), so its tridiagonal form suffices. If X is wide, b = E⁻¹X'a with (A A' + 2 lam I) a = y.
For a signal, the matrix is banded, and each lam has a Cholesky factorization.

Iterative refinement then runs on all the points at once. A point is accepted if its gradient is zero to
rounding error, and its last correction was negligible. Except for a signal, the multipliers of radii are
found first, as the roots of log ||D b||² - log radius in log lam.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import eigh, lapack, solve_triangular, svdvals

from l1forms.linalg.factorization import (
    BandedCholesky,
    compute_upper_cholesky,
    factorize_banded_cholesky,
    replace_zeros,
)
from l1forms.linalg.operator import Operator, get_entries
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.tridiagonal_form import TridiagonalForm
from l1forms.paths.compression import find_reduction
from l1forms.problem.least_squares import SignalModel
from l1forms.problem.penalties import SquaredPenalty
from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

MAX_DIMENSION = 3000
MAX_BANDWIDTH = 100
MAX_BAND_ENTRIES = 20_000_000  # of the factors that are kept at once
MAX_BANDED_STIFFNESS = 1e14  # ratio of the term's diagonal to the mean weight; beyond it refinement diverges
MIN_POINT_COUNT = 8  # for fewer, a Cholesky factorization at each point is faster
MAX_STORED_COEFFICIENTS = 20_000_000
MIN_RCOND = 1e-12  # of G + r D'D with a unit diagonal; below it the minimizer may not be unique
MAX_RIDGE_SCALE_RATIO = 1e3  # of the column norms of a tall A; beyond it the pencil is more accurate
MIN_SPECTRAL_LAM = 1e-10  # relative to the largest eigenvalue; squared if singular values give them
MAX_CORRECTIONS = 8
MAX_RELATIVE_CORRECTION = 1e-10
RADIUS_TOLERANCE = 1e-10  # relative
MULTIPLIER_RANGE = (1e-9, 1e12)  # relative to tr X'X / tr D'D

type BatchSolver = Callable[[Array, Array], Array]  # of one right-hand side in each column, and their lams


class RidgeSpectrum(NamedTuple):
    """The s for which df = sum s / (s + 2 lam). Below `min_lam`, their rounding errors change the df."""

    values: Array
    min_lam: float


def can_solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> bool:
    """Return whether `solve_grid` applies, and is expected to be faster than a solve at each point."""
    design = problem.design
    if not _has_single_squared_term(problem):
        return False
    if len(grid) < MIN_POINT_COUNT or len(grid) * design.p > MAX_STORED_COEFFICIENTS:
        return False
    if isinstance(problem.quadratic, SignalModel):
        D = problem.operators[0].matrix
        starts = D.indptr[:-1]
        spans = np.maximum.reduceat(D.indices, starts) - np.minimum.reduceat(D.indices, starts)
        return None not in grid[0].lam and bool(spans.max(initial=0) <= MAX_BANDWIDTH)
    dimension = design.p if _get_ridge_diagonal(problem) is None else min(design.n, design.p)
    return dimension <= MAX_DIMENSION


def solve_grid(problem: Problem, grid: Sequence[Hyperparameters]) -> list[Candidate | None]:
    """Return the optimum at each point of `grid`, or None where lam = 0 or the check fails."""
    lams = np.array([point.lam[0] or 0.0 for point in grid])
    coefs: dict[float, Array] = {}
    if isinstance(problem.quadratic, SignalModel):
        for batch_lams, solve_bands in _iter_banded_solvers(problem, np.unique(lams[lams > 0])):
            coefs |= _refine_solutions(problem, solve_bands, batch_lams)
    elif decomposition := _decompose_problem(problem):
        compute_coefs, refine_coefs = decomposition
        if None in grid[0].lam:
            lams = _find_multipliers(problem, np.array([point.radius[0] for point in grid]), compute_coefs)
        if lams.any():
            coefs = refine_coefs(np.unique(lams[lams > 0]))
    return [
        Candidate(coefs[lam], [lam], is_converged=True)
        if lam in coefs and _meets_radius(problem, coefs[lam], point.radius[0])
        else None
        for point, lam in zip(grid, lams.tolist())
    ]


def _decompose_problem(
    problem: Problem,
) -> tuple[Callable[[Array], Array], Callable[[Array], dict[float, Array]]] | None:
    """Return two functions of lams: the unrefined coefficients, and the minimizers that pass the check."""
    design = problem.design
    diagonal = _get_ridge_diagonal(problem)
    if diagonal is not None and design.p > design.n:
        ridge = _WideRidge(problem, diagonal)
        return ridge.compute_coefs, ridge.refine_solutions
    solve = _decompose_pencil(problem) if diagonal is None else _build_ridge_solver(problem, diagonal)
    if solve is None:
        return None
    is_separable = isinstance(problem.operators[0], SelectionOperator)
    nonzero_mask = (design.column_norms[:, None] > 0) | (not is_separable)

    def solve_with_exact_zeros(rhs: Array, lams: Array) -> Array:
        return solve(rhs, lams) * nonzero_mask  # a zero column has no allowance for rounding error

    correlations = -problem.quadratic.compute_gradient(np.zeros(design.p))[:, None]
    return partial(solve_with_exact_zeros, correlations), partial(
        _refine_solutions, problem, solve_with_exact_zeros
    )


def compute_ridge_spectrum(problem: Problem) -> RidgeSpectrum | None:
    """Return None unless the problem is a ridge whose spectrum is cheap and accurate."""
    design = problem.design
    diagonal = find_ridge_diagonal(problem)
    if diagonal is None or min(design.n, design.p) > MAX_DIMENSION:
        return None
    if _get_ridge_diagonal(problem) is not None:
        values = np.maximum(_reduce_ridge(problem, diagonal).compute_eigenvalues(), 0.0)
        return RidgeSpectrum(values, MIN_SPECTRAL_LAM * values.max())
    if (reduction := find_reduction(problem)) is None:
        return None
    values = svdvals(reduction.build_rows() / np.sqrt(diagonal)) ** 2
    return RidgeSpectrum(values, MIN_SPECTRAL_LAM**2 * values.max())


def _has_single_squared_term(problem: Problem) -> bool:
    return len(problem.row_blocks) == 1 and isinstance(problem.row_blocks[0], SquaredPenalty)


def _find_multipliers(problem: Problem, radii: Array, compute_coefs: Callable[[Array], Array]) -> Array:
    """Return the lam at which ||D b||² equals each of `radii`, or 0 if it is outside `MULTIPLIER_RANGE`."""
    from scipy.optimize.elementwise import find_root

    D = problem.operators[0].matrix

    def compute_excess(log_lams: Array, log_radii: Array) -> Array:
        return np.log(np.square(D @ compute_coefs(np.exp(log_lams))).sum(axis=0)) - log_radii

    with np.errstate(all="ignore"):  # a radius or a norm of 0 has no root
        lam_scale = np.square(problem.design.column_norms).sum() / np.square(D.data).sum()
        lower, upper = np.log(lam_scale * np.array(MULTIPLIER_RANGE))
        tolerances = {"fatol": RADIUS_TOLERANCE / 100}
        result = find_root(compute_excess, (lower, upper), args=(np.log(radii),), tolerances=tolerances)
        return np.where(result.success, np.exp(result.x), 0.0)


def _meets_radius(problem: Problem, coef: Array, radius: float | None) -> bool:
    (penalty,) = problem.penalties
    return (
        radius is None
        or abs(penalty.compute_value(penalty.operator.matvec(coef)) - radius) <= RADIUS_TOLERANCE * radius
    )


def _refine_solutions(problem: Problem, solve: BatchSolver, lams: Array) -> dict[float, Array]:
    """Return the minimizer at each of `lams` that passes the check."""
    quadratic = problem.quadratic
    design = problem.design
    (operator,) = problem.operators
    abs_D = abs(operator.matrix)
    correlations = -quadratic.compute_gradient(np.zeros(design.p))[:, None]
    column_scales = replace_zeros(design.column_norms)[:, None]
    coefs = solve(np.repeat(correlations, len(lams), axis=1), lams)
    solutions: dict[float, Array] = {}
    for _ in range(MAX_CORRECTIONS):
        if not len(lams):
            break
        if quadratic.cached_gram is None:
            weighted = design.explicit_weights[:, None] * design.matvec(coefs)
            residuals = correlations - design.multiply_transposed(weighted)
        else:
            residuals = correlations - quadratic.cached_gram @ coefs
        residuals -= 2 * lams * _multiply_penalty_gram(operator, coefs)
        corrections = solve(residuals, lams)
        magnitudes = np.abs(coefs)
        allowances = CERTIFIED_TOLERANCE.data * np.transpose(
            [*map(quadratic.compute_gradient_scale, coefs.T)]
        )
        allowances += 2 * CERTIFIED_TOLERANCE.penalty * lams * (abs_D.T @ (abs_D @ magnitudes))
        max_corrections = MAX_RELATIVE_CORRECTION * (column_scales * magnitudes).max(axis=0)
        is_optimal = (np.abs(residuals) <= allowances).all(axis=0)
        is_optimal &= (column_scales * np.abs(corrections)).max(axis=0) <= max_corrections
        coefs += corrections
        solutions.update(zip(lams[is_optimal].tolist(), coefs.T[is_optimal]))
        lams = lams[~is_optimal]
        coefs = coefs[:, ~is_optimal]
    return solutions


def _multiply_penalty_gram(D: Operator, coefs: Array) -> Array:
    """Return D'D `coefs`. An operator's successive differences are more accurate than its matrix."""
    if isinstance(D, SelectionOperator):
        return D.rmatvec(D.matvec(np.ones(len(coefs))))[:, None] * coefs
    return np.transpose([D.rmatvec(D.matvec(coef)) for coef in coefs.T])


def _iter_banded_solvers(problem: Problem, lams: Array) -> Iterator[tuple[Array, BatchSolver]]:
    """Yield batches of the `lams` at which W + 2 lam D'D has a usable factor, each with its solver."""
    (operator,) = problem.operators
    weights = problem.design.explicit_weights
    null_basis = operator.compute_null_space(np.ones(operator.shape[0], bool)).basis
    if null_basis.shape[1] and null_basis.factorize_gram(weights).is_singular():
        return  # the minimizer is not unique
    values, rows, columns = get_entries(sp.tril(operator.matrix.T @ operator.matrix))
    bands = np.zeros((1 + (rows - columns).max(initial=0), len(weights)), order="F")
    bands[rows - columns, columns] = 2 * values
    usable_lams = lams[lams * bands[0].max() <= MAX_BANDED_STIFFNESS * weights.mean()]
    for batch in batched(usable_lams.tolist(), 1 + MAX_BAND_ENTRIES // bands.size, strict=False):
        factors = {}
        for lam in batch:
            hessian = lam * bands
            hessian[0] += weights
            if (factor := factorize_banded_cholesky(hessian, overwrite=True)) is not None:
                factors[lam] = factor
        if factors:
            yield np.array([*factors]), partial(_solve_by_factors, factors)


def _solve_by_factors(factors: dict[float, BandedCholesky], rhs: Array, lams: Array) -> Array:
    return np.transpose([factors[lam].solve(column) for lam, column in zip(lams.tolist(), rhs.T)])


def find_ridge_diagonal(problem: Problem) -> Array | None:
    """Return E if X is a matrix, and the only term is squared and selects every coefficient."""
    design = problem.design
    if isinstance(problem.quadratic, SignalModel) or not _has_single_squared_term(problem):
        return None
    (D,) = problem.operators
    if not isinstance(D, SelectionOperator) or min(design.n, design.p) < 2:
        return None
    diagonal = D.rmatvec(D.matvec(np.ones(design.p)))
    return diagonal if diagonal.all() else None


def _get_ridge_diagonal(problem: Problem) -> Array | None:
    """Return E for a ridge, if X is wide or the columns of A have similar norms."""
    design = problem.design
    if (diagonal := find_ridge_diagonal(problem)) is None:
        return None
    norms = design.column_norms / np.sqrt(diagonal)
    is_well_scaled = norms.max() <= MAX_RIDGE_SCALE_RATIO * norms[norms > 0].min(initial=np.inf)
    return diagonal if is_well_scaled or design.p > design.n else None


def _decompose_pencil(problem: Problem) -> BatchSolver | None:
    """Return the solver of (G + 2 lam D'D) b = rhs, or None if G and D'D have a common null space."""
    gram = problem.quadratic.gram
    D = problem.operators[0].matrix
    penalty_gram = (D.T @ D).toarray()
    both_mask = (gram.diagonal() > 0) & (penalty_gram.diagonal() > 0)
    ratios = gram.diagonal()[both_mask] / penalty_gram.diagonal()[both_mask]
    total = gram + (np.median(ratios) if len(ratios) else 1.0) * penalty_gram
    scales = np.sqrt(replace_zeros(total.diagonal()))
    total /= np.outer(scales, scales)
    factor = compute_upper_cholesky(total)
    if factor is None or lapack.dpocon(factor, np.abs(total).sum(axis=0).max())[0] < MIN_RCOND:
        return None
    factor *= scales
    reduced = lapack.dsygst(gram, factor)[0]
    vectors = solve_triangular(factor, eigh(reduced, lower=False, driver="evd")[1], check_finite=False)
    data_values = np.maximum((vectors * (gram @ vectors)).sum(axis=0), 0.0)[:, None]
    penalty_values = np.square(D @ vectors).sum(axis=0)[:, None]
    return lambda rhs, lams: vectors @ (vectors.T @ rhs / (data_values + 2 * lams * penalty_values))


def _reduce_ridge(problem: Problem, diagonal: Array) -> TridiagonalForm:
    """Return the form of the smaller of A'A and A A', for E = diag(`diagonal`)."""
    design = problem.design
    scales = diagonal**-0.5
    if design.p <= design.n:
        return TridiagonalForm(problem.quadratic.gram * np.outer(scales, scales))
    return TridiagonalForm(compute_ridge_row_gram(problem, diagonal))


def compute_ridge_row_gram(problem: Problem, diagonal: Array) -> Array:
    """Return a new array with A A', for E = diag(`diagonal`)."""
    if diagonal.min() == diagonal.max():
        return problem.quadratic.row_gram / diagonal[0]
    return problem.design.compute_row_gram(problem.design.matrix * diagonal**-0.5)


def _build_ridge_solver(problem: Problem, diagonal: Array) -> BatchSolver:
    """Return the solver of (G + 2 lam E) b = rhs, for E = diag(`diagonal`)."""
    form = _reduce_ridge(problem, diagonal)
    scales = diagonal[:, None] ** -0.5
    return lambda rhs, lams: scales * form.solve_shifted(scales * rhs, 2 * lams)


class _WideRidge:
    """The system for a. The gradient in b is X' times its residual, with the rows of X whitened."""

    def __init__(self, problem: Problem, diagonal: Array) -> None:
        self._quadratic = problem.quadratic
        self._diagonal = diagonal[:, None]
        self._form = _reduce_ridge(problem, diagonal)
        self._sqrt_weights = problem.design.sqrt_weights[:, None]
        self._y = self._sqrt_weights * problem.quadratic.y[:, None]

    def compute_coefs(self, lams: Array) -> Array:
        return self._convert_duals(self._form.solve_shifted(self._y, 2 * lams))

    def _convert_duals(self, duals: Array) -> Array:
        design = self._quadratic.design
        weighted = self._sqrt_weights * duals
        if design.has_intercept:
            weighted -= np.outer(design.explicit_weights, weighted.sum(axis=0) / design.weight_sum)
        return design.multiply_transposed(weighted) / self._diagonal

    def refine_solutions(self, lams: Array) -> dict[float, Array]:
        """Return the minimizer at each of `lams` that passes the check."""
        design = self._quadratic.design
        column_norms = design.column_norms[:, None]
        duals = self._form.solve_shifted(self._y, 2 * lams)
        coefs = self._convert_duals(duals)
        solutions: dict[float, Array] = {}
        for _ in range(MAX_CORRECTIONS):
            residuals = self._y - self._sqrt_weights * design.matvec(coefs) - 2 * lams * duals
            steps = self._form.solve_shifted(residuals, 2 * lams)
            corrections = self._convert_duals(steps)
            magnitudes = column_norms * np.abs(coefs)
            allowances = CERTIFIED_TOLERANCE.data * (self._quadratic.y_norm + magnitudes.sum(axis=0))
            rounding_errors = EPS * np.linalg.norm(duals, axis=0) * (column_norms**2 / self._diagonal).max()
            errors = np.maximum((column_norms * np.abs(corrections)).max(axis=0), rounding_errors)
            is_optimal = np.linalg.norm(residuals, axis=0) <= allowances
            is_optimal &= errors <= MAX_RELATIVE_CORRECTION * magnitudes.max(axis=0)
            coefs += corrections
            solutions.update(zip(lams[is_optimal].tolist(), coefs.T[is_optimal]))
            if is_optimal.all():
                break
            lams = lams[~is_optimal]
            coefs = coefs[:, ~is_optimal]
            duals = (duals + steps)[:, ~is_optimal]
        return solutions
