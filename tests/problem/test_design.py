"""The compiled copy of X must equal the NumPy one."""

import numpy as np
import pytest
import scipy.sparse as sp

from l1forms.errors import InputError
from l1forms.problem import design as design_module
from l1forms.problem.design import build_design
from l1forms.utils.arrays import to_dense


def to_csc_with_duplicates(X):
    halves = sp.csc_array(X / 2)
    return sp.csc_array((halves.data.repeat(2), halves.indices.repeat(2), 2 * halves.indptr), X.shape)


LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=1)[:, ::2],
    "csc": sp.csc_array,
    "csr": sp.csr_array,
    "duplicates": to_csc_with_duplicates,
}


@pytest.fixture(autouse=True)
def compile_every_size(monkeypatch):
    monkeypatch.setattr(design_module, "MAX_UNCOMPILED_ENTRIES", 0)
    monkeypatch.setattr(design_module, "MAX_UNTILED_ENTRIES", 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5), (8, 16), (515, 19), (2051, 8), (30, 1), (2, 41)])
def test_compiled_copy_has_the_entries_and_moments_of_x(layout, shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal(shape)
    X[:, 0] += 1e6
    weights = rng.uniform(0.5, 2, len(X))
    y = rng.standard_normal(len(X))
    y -= np.average(y, weights=weights)
    design, correlations = build_design(LAYOUTS[layout](X), y, weights, True, may_compile=True)
    centered = X - np.average(X, axis=0, weights=weights)
    np.testing.assert_array_equal(to_dense(design.matrix), X - design.shift)
    np.testing.assert_allclose(design.column_means + design.shift, weights @ X / weights.sum(), atol=1e-12)
    np.testing.assert_allclose(design.column_norms, np.sqrt(weights @ centered**2))
    np.testing.assert_allclose(correlations, (weights * y) @ centered, atol=1e-7)


@pytest.mark.parametrize("layout", ["row-major", "column-major", "csc"])
@pytest.mark.parametrize("entry", [np.nan, np.inf, 1e200])
@pytest.mark.parametrize("row_weight", [0.0, 1.0])
def test_compiled_copy_rejects_an_invalid_entry(layout, entry, row_weight):
    X = np.ones((40, 16))
    X[5, 9] = entry
    weights = np.ones(40)
    weights[5] = row_weight
    with pytest.raises(InputError, match=r"X\[5, 9\]"):
        build_design(LAYOUTS[layout](X), np.zeros(40), weights, True, may_compile=True)
