"""The numba decorators. Import this module only from modules that are loaded lazily."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, overload, register_jitable

from l1forms.utils.typing import Array


def jit_exact[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a loop on its first call, with strict IEEE arithmetic.

    The loop releases the GIL and cannot be interrupted, so each call must do a bounded amount of work.
    """
    return _compile_function(function, fastmath=False)


def jit_exact_no_alloc[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_exact`, for a loop that allocates no array. Calls between such loops count no references."""
    return _compile_function(function, fastmath=False, _nrt=False)


def jit_fastmath[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_exact`, but allow reassociation and fused multiply-add, so that sums are vectorized."""
    return _compile_function(function, fastmath={"reassoc", "contract"})


def jit_no_alloc[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_fastmath`, for a loop that allocates no array. It compiles faster without refcounts."""
    return _compile_function(function, fastmath={"reassoc", "contract"}, _nrt=False)


def jit_inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `jit_no_alloc`, but inlined into compiled callers. A call from Python runs uncompiled."""
    options = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(Function, register_jitable(forceinline=True, _nrt=False, **options)(function))


def prefetch_entry(array: Array, flat_index: int) -> None:
    """In compiled code, start to load an entry of a contiguous `array` into the cache.

    This is only a hint to the processor, so `flat_index` may be out of bounds.
    """


@overload(prefetch_entry, inline="always")
def _compile_prefetch(array, flat_index):  # type: ignore[no-untyped-def]  # numba compares the signatures
    return lambda array, flat_index: _emit_prefetch(array, flat_index)


@intrinsic
def _emit_prefetch(typing_context: Any, array: Any, flat_index: Any) -> tuple[Any, Callable[..., None]]:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        data = context.make_array(array)(context, builder, arguments[0]).data
        operands = [builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)]
        operands += map(cgutils.int32_t, (0, 3, 1))  # a read, into all levels of the data cache
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands
        )

    return numba.void(array, numba.intp), generate_code


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return cast(Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the package nor the user's cache directory is writable
        return cast(Function, numba.njit(**options)(function))
