"""The Gram matrix of a fold's training rows, as that of all rows minus that of the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.paths.compression import MAX_COMPRESSED_COLUMNS
from l1forms.problem.design import DesignMatrix
from l1forms.utils.typing import Array

MIN_DOWNDATED_ENTRIES = 20_000  # of X; for fewer, downdating the Gram matrix saves no time


class RemovedRows(NamedTuple):
    """The rows A of the design's `matrix` that a fold does not train on, with A'w and A'WA."""

    indices: Array
    matrix: Array
    sums: Array
    products: Array


def compute_removed_rows(canonical: CanonicalModel, train: Array) -> RemovedRows | None:
    """Return the rows outside `train`, or None if the model does not allow downdating, or it is slow."""
    problem = canonical.convex_problem
    design = problem.design
    if problem.y is not None or type(design) is not DesignMatrix or design.is_sparse:
        return None
    if design.p > min(len(train), MAX_COMPRESSED_COLUMNS) or design.matrix.size < MIN_DOWNDATED_ENTRIES:
        return None
    if canonical.adaptive_weighting or (canonical.columns.scale is not None and not design.has_intercept):
        return None
    train_counts = np.bincount(train, minlength=design.n)
    indices = np.flatnonzero(train_counts == 0)
    if train_counts.max() > 1 or 2 * len(indices) > len(train) + 1:
        return None
    matrix = design.matrix.T.take(indices, axis=1).T
    sqrt_weights = design.sqrt_weights[indices]
    weighted = matrix if design.weights is None else matrix * sqrt_weights[:, None]
    return RemovedRows(indices, matrix, sqrt_weights @ weighted, weighted.T @ weighted)


def share_removed_rows(
    canonical: CanonicalModel, splits: Sequence[tuple[Array, Array]]
) -> list[RemovedRows | None]:
    """Return `compute_removed_rows` for each split, or None to leave that to the fold.

    If those rows partition X, their products also give the model its Gram matrix, which halves the work.
    """
    quadratic = canonical.convex_problem.quadratic
    design = quadratic.design
    is_compact = len(splits) * design.p <= design.n  # the products then take less memory than X
    removed_count = sum(design.n - len(train) for train, _ in splits)
    if quadratic.cached_gram is not None or not is_compact or removed_count != design.n:
        return [None] * len(splits)
    blocks = [compute_removed_rows(canonical, train) for train, _ in splits]
    if all(blocks) and np.bincount(np.concatenate([block.indices for block in blocks if block])).max() == 1:
        products = sum(block.products for block in blocks if block)
        quadratic.cache_gram(products - _compute_mean_products(design.weight_sum, design.column_means))
    return blocks


def downdate_gram(
    design: DesignMatrix, gram: Array, removed: RemovedRows, weight_sum: float
) -> tuple[Array, Array]:
    """Return the column means and the centered Gram matrix of `design` without the `removed` rows.

    `weight_sum` is that of the remaining rows.
    """
    means = (design.weight_sum * design.column_means - removed.sums) * (design.has_intercept / weight_sum)
    downdated = gram - removed.products
    downdated += _compute_mean_products(design.weight_sum, design.column_means)
    downdated -= _compute_mean_products(weight_sum, means)
    return means, downdated


def _compute_mean_products(weight_sum: float, means: Array) -> Array:
    """Return what centering subtracts from X'WX. It is exactly symmetric."""
    scaled = np.sqrt(weight_sum) * means
    return np.outer(scaled, scaled)
