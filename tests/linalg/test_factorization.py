"""The shared factorizations, against dense solves."""

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from l1forms.linalg import factorization
from l1forms.linalg.conjugate_gradients import build_iterative_solver

SIZE = 12
RHS = np.random.default_rng(0).standard_normal(SIZE)
TRIDIAGONAL = sp.diags_array([-1.0, 3.0, -1.0], offsets=[-1, 0, 1], shape=(SIZE, SIZE)).toarray()
SOLUTION = np.linalg.solve(TRIDIAGONAL, RHS)


@pytest.mark.parametrize("overwrite", [False, True])
def test_cholesky_solves_and_overwrites_only_on_request(overwrite):
    matrix = TRIDIAGONAL.copy()
    cholesky = factorization.factorize_cholesky(matrix, overwrite=overwrite)
    assert_allclose(cholesky.solve(RHS), SOLUTION)
    assert_allclose(cholesky.solve_vector(RHS), SOLUTION)
    assert_allclose(cholesky.pivots, np.linalg.cholesky(TRIDIAGONAL).diagonal())
    assert np.shares_memory(cholesky.factor, matrix) == overwrite


def test_upper_cholesky_factor_is_triangular():
    assert_allclose(factorization.compute_upper_cholesky(TRIDIAGONAL), np.linalg.cholesky(TRIDIAGONAL).T)


@pytest.mark.parametrize(
    "factorize", [factorization.factorize_cholesky, factorization.compute_upper_cholesky]
)
def test_cholesky_rejects_indefinite_matrices_and_small_pivots(factorize):
    assert factorize(np.diag([1.0, -1.0])) is None
    assert factorize(np.diag([1.0, 1e-8]), min_pivot=1e-3) is None
    assert factorize(np.diag([1.0, 1e-8]), min_pivot=np.array([1e-3, 1e-5])) is not None


def test_banded_cholesky_solves_or_rejects():
    bands = np.array([np.full(SIZE, 3.0), np.full(SIZE, -1.0)])
    assert_allclose(factorization.factorize_banded_cholesky(bands).solve(RHS), SOLUTION)
    assert factorization.factorize_banded_cholesky(-bands) is None


def test_symmetric_sparse_factorization_solves_or_rejects():
    assert_allclose(factorization.factorize_symmetric_sparse(sp.csr_array(TRIDIAGONAL)).solve(RHS), SOLUTION)
    assert factorization.factorize_symmetric_sparse(sp.csr_array(np.ones((2, 2)))) is None


@pytest.mark.parametrize("scale", [1.0, 1.0 + 0.5j])
def test_reordering_recovers_the_band_of_a_permuted_matrix(scale):
    order = np.random.default_rng(1).permutation(SIZE)
    matrix = scale * TRIDIAGONAL[order][:, order]
    band = factorization.ReorderedBand(sp.csr_array(matrix))
    assert band.bandwidth == 1
    for shift in (np.arange(SIZE), -10.0 * np.ones(SIZE)):
        assert_allclose(band.factorize(shift).solve(RHS), np.linalg.solve(matrix + np.diag(shift), RHS))
    assert_allclose(band.factorize().solve(RHS), np.linalg.solve(matrix, RHS))


def test_banded_lu_reports_a_singular_matrix():
    assert factorization.ReorderedBand(sp.csr_array(np.ones((2, 2)))).factorize().lu.is_singular


@pytest.mark.parametrize("signed_weight", [1.0, -1.0])
def test_woodbury_solver_applies_a_low_rank_update(signed_weight):
    F = 0.2 * np.random.default_rng(2).standard_normal((3, SIZE))
    solve_base = factorization.factorize_cholesky(TRIDIAGONAL).solve
    solve = factorization.build_woodbury_solver(solve_base, F, signed_weight)
    assert_allclose(solve(RHS), np.linalg.solve(TRIDIAGONAL + signed_weight * F.T @ F, RHS))


def test_capacitance_matrix_inverts_an_update_of_the_identity():
    F = np.random.default_rng(3).standard_normal((3, SIZE))
    capacitance = factorization.factorize_capacitance(F @ F.T)
    actual = factorization.apply_woodbury(RHS, F.dot, capacitance.solve, F.T.dot)
    assert_allclose(actual, np.linalg.solve(np.eye(SIZE) + F.T @ F, RHS))


def test_square_sparse_factorization_handles_narrow_and_wide_bands():
    rhs = np.arange(40.0)
    for offset in (1, 39):
        matrix = 2 * np.eye(40) + np.eye(40, k=offset)
        solve = factorization.factorize_square_sparse(sp.csr_array(matrix)).solve
        assert_allclose(matrix @ solve(rhs), rhs, atol=1e-12)


def factorize_normal_equations(method, F):
    gram = F.T @ F
    scales = np.linalg.norm(F, axis=0)
    match method:
        case "dense":
            return factorization.factorize_dense(gram, scales, lambda: F)
        case "sparse":
            return factorization.factorize_sparse(sp.csr_array(gram), scales)
        case "banded":
            bands = np.array([gram.diagonal(), np.append(gram.diagonal(-1), 0.0)])
            return factorization.factorize_banded(bands, scales**2)
    return build_iterative_solver(gram.dot, scales)


@pytest.mark.parametrize("method", ["dense", "sparse", "banded", "iterative"])
@pytest.mark.parametrize("is_singular", [False, True])
def test_semidefinite_solvers_detect_singularity_and_solve_consistent_systems(method, is_singular):
    F = np.diff(np.eye(SIZE), axis=0)
    if not is_singular:
        F = np.vstack([F, np.eye(SIZE)])
    result = factorize_normal_equations(method, F)
    rhs = F.T @ F @ RHS
    assert result.is_singular() == is_singular
    assert_allclose(F.T @ F @ result.solve(rhs), rhs, atol=1e-7)


def test_dense_factorization_recovers_the_accuracy_that_the_gram_matrix_loses():
    F = np.array([[1.0, 1.0], [1e-9, 0.0], [0.0, 1e-9]])
    result = factorize_normal_equations("dense", F)
    assert result.is_ill_conditioned and not result.is_singular()
    assert_allclose(result.solve(np.array([1.0, -1.0])), [1e18, -1e18], rtol=1e-5)


def test_stiff_factorization_keeps_the_data_under_a_large_penalty():
    """As the penalty on differences grows, the solution tends to the mean of the right-hand side."""
    C = sp.csr_array(1e10 * np.diff(np.eye(SIZE), axis=0))
    result = factorization.factorize_stiff(sp.eye_array(SIZE, format="csr"), C, np.full(SIZE, 1e10))
    assert not result.is_singular()
    assert_allclose(result.solve(RHS), RHS.mean())


@pytest.mark.parametrize("curvature", [0.0, 1e-14])
def test_stiff_factorization_falls_back_if_the_saddle_point_matrix_is_singular(curvature):
    gram = sp.diags_array([1.0, 1.0, curvature], format="csr")
    C = sp.csr_array([[1e5, -1e5, 0.0]])
    result = factorization.factorize_stiff(gram, C, np.array([1e5, 1e5, 1.0]))
    assert result.is_singular() and result.is_ill_conditioned


def test_stiff_factorization_falls_back_if_the_band_is_wide():
    C = 1e4 * np.random.default_rng(4).standard_normal((80, 80))
    hessian = np.eye(80) + C.T @ C
    gram = sp.eye_array(80, format="csr")
    result = factorization.factorize_stiff(gram, sp.csr_array(C), np.sqrt(hessian.diagonal()))
    assert result.is_ill_conditioned
    assert_allclose(result.solve(hessian @ np.ones(80)), 1.0, rtol=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_a_decaying_null_vector_makes_a_band_singular(seed):
    """F has one row fewer than columns, and its null vector decreases by about 1/3 a column."""
    rng = np.random.default_rng(seed)
    F = sp.diags_array([rng.uniform(0.9, 1.1, 59), rng.uniform(2.9, 3.1, 59)], offsets=[0, 1], shape=(59, 60))
    gram = sp.csr_array(F.T @ F)
    bands = np.array([gram.diagonal(), np.append(gram.diagonal(-1), 0)], order="F")
    assert factorization.factorize_banded(bands, gram.diagonal()).is_singular()
    assert factorization.factorize_sparse(gram, np.sqrt(gram.diagonal())).is_singular()
