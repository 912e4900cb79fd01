"""One BLAS thread pool at a time.

The wheels of NumPy and SciPy each bundle a BLAS library with its own pool, whose threads spin after a call.
Alternating between the two is then slower than one thread. SciPy's pool is therefore limited to one thread
while a computation runs, except in a factorization that takes long enough to pay for that competition.
"""

import sys
from collections.abc import Callable
from functools import cache
from pathlib import PurePath
from threading import Lock
from typing import Any

MIN_PARALLEL_FLOPS = 1e10  # of a factorization that takes longer than the threads spin

_lock = Lock()
_original_thread_count = 0  # of SciPy's pool, or 0 if it is not limited


@cache
def _find_scipy_blas() -> Any:
    """Return the controller of the BLAS in SciPy's wheel, or None if SciPy shares NumPy's library."""
    from threadpoolctl import ThreadpoolController

    for controller in ThreadpoolController().select(user_api="blas").lib_controllers:
        directory = PurePath(controller.filepath).parent
        if directory.name == "scipy.libs" or directory.parts[-2:] == ("scipy", ".dylibs"):
            return controller
    return None


def limit_scipy_threads() -> None:
    """Limit SciPy's pool to one thread, if it is loaded."""
    global _original_thread_count
    if _original_thread_count or "scipy.linalg.blas" not in sys.modules:
        return
    with _lock:
        controller = _find_scipy_blas()
        if controller is not None and (thread_count := controller.get_num_threads()) > 1:
            _original_thread_count = thread_count
            controller.set_num_threads(1)


def restore_scipy_threads() -> None:
    """Undo `limit_scipy_threads`."""
    global _original_thread_count
    with _lock:
        if _original_thread_count:
            _find_scipy_blas().set_num_threads(_original_thread_count)
            _original_thread_count = 0


def call_factorization(flops: float, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a SciPy `function`, with all its threads if `flops` is at least MIN_PARALLEL_FLOPS."""
    if flops < MIN_PARALLEL_FLOPS or not _original_thread_count:
        return function(*args, **kwargs)
    restore_scipy_threads()
    try:
        return function(*args, **kwargs)
    finally:
        limit_scipy_threads()
