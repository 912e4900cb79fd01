"""The compiled LU factorization of a narrow band."""

import numpy as np
import pytest
import scipy.sparse as sp

from l1forms.linalg.band_kernels import NarrowBandedLU
from l1forms.linalg.factorization import ReorderedBand


@pytest.mark.parametrize(("size", "bandwidth"), [(2, 1), (6, 5), (40, 1), (40, 3), (40, 12)])
def test_a_band_with_a_zero_diagonal_is_solved_by_pivoting(size, bandwidth):
    rng = np.random.default_rng(0)
    A = np.triu(np.tril(rng.normal(size=(size, size)), bandwidth), -bandwidth)
    np.fill_diagonal(A, 0.0)
    rhs = rng.normal(size=size)
    factorization = ReorderedBand(sp.csr_array(A)).factorize(lu_class=NarrowBandedLU)
    assert not factorization.lu.is_singular
    np.testing.assert_allclose(factorization.solve(rhs), np.linalg.solve(A, rhs), rtol=1e-9)


def test_a_zero_pivot_is_reported():
    assert ReorderedBand(sp.csr_array(np.ones((2, 2)))).factorize(lu_class=NarrowBandedLU).lu.is_singular
