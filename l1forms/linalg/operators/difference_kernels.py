"""The compiled loop of `difference`, for long signals."""

from l1forms.utils.jit import jit_exact_no_alloc
from l1forms.utils.typing import Array


@jit_exact_no_alloc
def accumulate_rows(rows: Array) -> None:
    """Replace each row by its cumulative sum. The result equals NumPy's, but the sum stays in a register."""
    for i in range(rows.shape[0]):
        total = 0.0
        for j in range(rows.shape[1]):
            total += rows[i, j]
            rows[i, j] = total
