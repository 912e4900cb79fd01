import numpy as np
import pytest
import scipy.linalg  # noqa: F401 (loads SciPy's BLAS)
from threadpoolctl import ThreadpoolController, threadpool_limits

import l1forms as lf
from l1forms.utils import blas_threads
from l1forms.utils.progress import show_progress


@pytest.fixture
def scipy_blas():
    controller = blas_threads._find_scipy_blas()
    if controller is None:
        pytest.skip("SciPy shares NumPy's BLAS")
    with threadpool_limits(2):
        yield controller


def get_thread_counts():
    return sorted(library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info())


def test_only_scipy_is_limited_until_the_outermost_task_ends(scipy_blas):
    serial_count = get_thread_counts().count(1)  # other packages may bundle a BLAS without threads
    with show_progress("outer"):
        with show_progress("inner"):
            assert get_thread_counts().count(1) == serial_count + 1
        assert scipy_blas.get_num_threads() == 1
    assert scipy_blas.get_num_threads() == 2


def test_thread_count_is_restored_after_an_error(scipy_blas):
    with pytest.raises(lf.InputError):
        lf.lasso(np.eye(3), np.ones(3)).solve(lam=-1)
    assert scipy_blas.get_num_threads() == 2


@pytest.mark.parametrize(("flops", "expected_count"), [(1e6, 1), (1e12, 2)])
def test_large_factorization_gets_all_threads(scipy_blas, flops, expected_count):
    with show_progress("task"):
        assert blas_threads.call_factorization(flops, scipy_blas.get_num_threads) == expected_count
        assert scipy_blas.get_num_threads() == 1
