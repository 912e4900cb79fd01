"""The path of a lasso without ties, by least angle regression with the lasso modification.

With penalty weights w, support A and signs s, the KKT conditions are

    X_A'(y - X b) = lam w_A s_A,    |X_j'(y - X b)| <= lam w_j  for j outside A,

so b_A is linear in lam until a coefficient reaches zero or a correlation reaches its bound. A chain D is a
lasso in the differences of b, on the cumulative sums of the columns of X. A sign constraint removes one side
of a correlation's bound.

Knots are computed in batches by `lars_pivoting`. For a wide X, a batch uses only a working set of columns.
Each knot is then checked on all columns, and a batch that missed a column is repeated. Ties and dependent
columns raise `FastPathError`.

Reference: Efron, Hastie, Johnstone and Tibshirani (2004), "Least angle regression", Annals of Statistics
32(2).
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operator import Operator, scatter_values
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.paths.base import (
    MAX_STORED_COEFFICIENTS,
    FastPathError,
    Polyline,
    SignChanges,
    compute_loss,
    compute_progress,
    integrate_multiplier,
)
from l1forms.paths.lars_pivoting import KnotBatch, compute_knot_batch
from l1forms.problem.constraints import Constraints
from l1forms.problem.least_squares import GramBlock, QuadraticModel, SignalModel
from l1forms.problem.tolerances import CERTIFIED_TOLERANCE
from l1forms.solvers.working_set.bounds import find_sign_bounds
from l1forms.utils import limits
from l1forms.utils.arrays import to_dense
from l1forms.utils.progress import show_progress
from l1forms.utils.typing import Array

MAX_UNSCREENED_COLUMNS = 250
MAX_UNSCREENED_TALL_COLUMNS = 1500  # the same limit where p <= n
MIN_SCREENED_COLUMNS = 100  # in a working set, besides the support
MAX_SCREENING_ATTEMPTS = 30
SCREENING_MARGIN = 0.3  # fraction of the range of lam that the working set covers, kept as a safety margin
MAX_BATCH_LAM_RATIO = 0.97  # of a batch's last lam to its first
FINAL_BATCH_LAM_RATIO = 1.03  # a batch that would stop within this factor of lam_min continues to it
MAX_DENSIFIED_ENTRIES = 20_000_000  # of a sparse X whose columns are summed for a chain
CHUNK_ENTRIES = 20_000  # the knots with this many coefficients stay in the cache
MIN_SUM_NORM_RATIO = 1e-4  # of a cumulative sum of columns, to the sum of their norms
MAX_SUM_NORM_RATIO = 1e4  # of a cumulative sum of columns, to the smallest column norm
CORRELATION_TIE_TOLERANCE = 1e-10  # a correlation at this relative distance from its bound is at the bound


class SparseBatch(NamedTuple):
    """A batch of knots whose coefficients are zero outside `column_indices`."""

    column_indices: Array
    knots: KnotBatch


class _Checkpoint(NamedTuple):
    """A solution at which the correlations of all columns are known."""

    lam: float
    residual: Array
    correlations: Array
    is_proportional: bool  # whether all correlations are proportional to lam, as when the fit can interpolate


def is_applicable(quadratic: QuadraticModel, D: Operator) -> bool:
    """Return whether an L1 term with this `D` is a lasso in the coefficients or in their differences."""
    if isinstance(quadratic, SignalModel) or D.shape[0] == 0:
        return False
    if isinstance(D, ChainOperator):
        design = quadratic.design
        return not design.is_sparse or design.n * design.p <= MAX_DENSIFIED_ENTRIES
    return isinstance(D, SelectionOperator) and np.bincount(D.columns).max() == 1


def trace_lars(
    quadratic: QuadraticModel,
    D: Operator,
    term_index: int,
    lam_min: float,
    constraints: Constraints | None = None,
) -> Polyline:
    """Return the path down to `lam_min`.

    Raise FastPathError at a tie or a dependent column, and unless `constraints` only fix signs in a lasso.
    """
    weights, rows = _get_lasso_weights_and_rows(D)
    excluded_signs = _find_excluded_signs(D, weights, constraints)
    stored_batches: list[SparseBatch] = []
    events = []
    radii = []
    coef_count = 0
    with show_progress("Tracing the path") as report_progress:
        for batch in _iter_batches(quadratic, D, lam_min, excluded_signs):
            indices, knots = batch
            radii.append(np.abs(knots.coefs) @ np.abs(weights[indices]))
            events.append((knots.lam, indices[knots.columns], knots.signs))
            coef_count += knots.coefs.size
            if coef_count <= MAX_STORED_COEFFICIENTS:
                stored_batches.append(batch)
            else:
                stored_batches.clear()
            if len(knots.lam):
                lam_max = next(lam[0] for lam, *_ in events if len(lam))
                report_progress(compute_progress(knots.lam[-1], lam_max, lam_min))
    lam, columns, signs = map(np.concatenate, zip(*events))
    radius = np.concatenate(radii)
    df = np.count_nonzero(weights == 0) + np.append(0, np.cumsum(np.where(signs, 1, -1)))
    row_signs = (signs * np.sign(weights[columns])).astype(np.int8)
    sign_changes = SignChanges(np.arange(1, len(lam)), rows[columns], row_signs)
    (last_coef,) = _iter_coefs(D, [SparseBatch(indices, knots._replace(coefs=knots.coefs[-1:]))])
    loss = integrate_multiplier(lam, radius, compute_loss(quadratic, last_coef))
    if coef_count <= MAX_STORED_COEFFICIENTS:
        coef_factory = partial(_iter_coefs, D, stored_batches)
    else:
        coef_factory = partial(_recompute_coefs, quadratic, D, lam_min, excluded_signs)
    return Polyline(lam, radius, loss, df, (term_index,), sign_changes, coef_factory)


def _find_excluded_signs(D: Operator, weights: Array, constraints: Constraints | None) -> Array:
    """Return the sign that each coefficient cannot have, or 0 if it can have both."""
    if constraints is None:
        return np.zeros(len(weights))
    excluded = find_sign_bounds(constraints) if isinstance(D, SelectionOperator) else None
    if excluded is None or (excluded.sum(axis=0) > (weights != 0)).any():
        raise FastPathError
    return np.array([-1.0, 1.0]) @ excluded


def _get_lasso_weights_and_rows(D: Operator) -> tuple[Array, Array]:
    """Return, for each coefficient of the equivalent lasso, its entry of `D` and the row of that entry."""
    assert isinstance(D, SelectionOperator | ChainOperator)
    row_count, p = D.shape
    columns = D.columns if isinstance(D, SelectionOperator) else np.arange(1, p)
    weights = np.broadcast_to(D.weights, row_count).astype(float)
    return scatter_values(weights, columns, p), scatter_values(np.arange(row_count), columns, p)


def _iter_coefs(D: Operator, batches: Iterable[SparseBatch]) -> Iterator[Array]:
    for indices, knots in batches:
        chunk_size = 1 + CHUNK_ENTRIES // D.shape[1]
        for start in range(0, len(knots.coefs), chunk_size):
            values = knots.coefs[start : start + chunk_size]
            coefs = np.zeros((len(values), D.shape[1]))
            coefs[:, indices] = values
            yield from coefs.cumsum(axis=1) if isinstance(D, ChainOperator) else coefs


def _recompute_coefs(
    quadratic: QuadraticModel, D: Operator, lam_min: float, excluded_signs: Array | float = 0.0
) -> Iterator[Array]:
    """Trace the path again. A pickled path of release 0.1.0 passes no `excluded_signs`."""
    return _iter_coefs(D, _iter_batches(quadratic, D, lam_min, excluded_signs))


def _iter_batches(
    quadratic: QuadraticModel, D: Operator, lam_min: float, excluded_signs: Array | float
) -> Iterator[SparseBatch]:
    if isinstance(D, ChainOperator):
        quadratic = _reparameterize_by_differences(quadratic)
    weights, _ = _get_lasso_weights_and_rows(D)
    return _LassoTracer(
        quadratic, np.abs(weights), np.broadcast_to(excluded_signs, len(weights))
    ).iter_batches(lam_min)


def _reparameterize_by_differences(quadratic: QuadraticModel) -> QuadraticModel:
    """Return the model in (b[0], diff(b)). Raise FastPathError if summing the columns loses accuracy."""
    design = quadratic.design
    column_sums = np.array(to_dense(design.matrix), order="F")
    for j in range(design.p - 2, -1, -1):  # np.cumsum would read across the columns
        column_sums[:, j] += column_sums[:, j + 1]
    transformed = QuadraticModel(column_sums, quadratic.y, design.weights, design.has_intercept)
    norms = transformed.design.column_norms
    norm_bounds = np.cumsum(design.column_norms[::-1])[::-1]
    has_cancellation = (norms <= MIN_SUM_NORM_RATIO * norm_bounds).any()
    if has_cancellation or norms.max() > MAX_SUM_NORM_RATIO * design.column_norms.min():
        raise FastPathError
    return transformed


class _LassoTracer:
    """Traces a weighted lasso, with its columns scaled to unit norm."""

    def __init__(self, quadratic: QuadraticModel, weights: Array, excluded_signs: Array) -> None:
        design = quadratic.design
        self.excluded_signs = excluded_signs
        self.quadratic = quadratic
        self.column_scales = replace_zeros(design.column_norms)
        self.penalty_weights = weights / self.column_scales
        self.unpenalized_mask = weights == 0
        self.correlations = design.rmatvec(quadratic.y) / self.column_scales
        max_columns = max(MAX_UNSCREENED_COLUMNS, min(design.n, MAX_UNSCREENED_TALL_COLUMNS))
        self.uses_screening = design.p > max_columns
        self._gram_block: GramBlock | None = None

    def iter_batches(self, lam_min: float) -> Iterator[SparseBatch]:
        """Yield the knots down to `lam_min`, with unscaled coefficients."""
        quadratic = self.quadratic
        signs = np.zeros(quadratic.design.p)
        indices = np.arange(quadratic.design.p)
        lam_start = np.inf
        checkpoint = _Checkpoint(np.inf, quadratic.y, self.correlations, False)
        while True:
            if self.uses_screening:
                indices, batch, checkpoint = self._compute_screened_batch(
                    checkpoint, signs, lam_start, lam_min
                )
            else:
                batch = self._compute_batch(indices, quadratic.gram, signs, lam_start, lam_min)
            for column, sign in zip(indices[batch.columns], batch.signs):
                signs[column] = sign
            is_last = batch.lam[-1] <= lam_min
            knot_count = len(batch.lam) if is_last else len(batch.lam) - 1
            used = np.union1d(np.flatnonzero(batch.coefs.any(axis=0)), batch.columns)
            coefs = batch.coefs[:knot_count].take(used, axis=1) / self.column_scales[indices[used]]
            columns = np.searchsorted(used, batch.columns)
            yield SparseBatch(indices[used], KnotBatch(batch.lam[:knot_count], coefs, columns, batch.signs))
            if is_last:
                return
            if knot_count:
                lam_start = batch.lam[-2]

    def _compute_batch(
        self, indices: Array, gram: Array, signs: Array, lam_start: float, lam_stop: float
    ) -> KnotBatch:
        """Return a batch on the columns `indices`, checked on those columns only."""
        scale = 1 / self.column_scales[indices]
        gram = gram * scale
        gram *= scale[:, None]
        batch = compute_knot_batch(
            gram,
            self.correlations[indices],
            self.penalty_weights[indices],
            self.excluded_signs[indices],
            signs[indices],
            lam_start,
            lam_stop,
            self.quadratic.y_norm,
        )
        self._check_kkt_conditions(indices, gram, batch, signs[indices])
        return batch

    def _compute_screened_batch(
        self, start: _Checkpoint, signs: Array, lam_start: float, lam_min: float
    ) -> tuple[Array, KnotBatch, _Checkpoint]:
        """Return a working set, a batch on it that is optimal for all columns, and the batch's endpoint."""
        working_mask, lam_stop = self._screen_columns(start, signs, lam_min)
        for _ in range(MAX_SCREENING_ATTEMPTS):
            indices = np.flatnonzero(working_mask)
            limits.check_size_limit(
                limits.STORED_ENTRIES, 3 * len(indices) ** 2, "The path's active columns", "Raise lam_min."
            )
            self._gram_block = self.quadratic.get_gram_block(indices, self._gram_block)
            gram = self._gram_block.get_submatrix(indices)
            batch = self._compute_batch(indices, gram, signs, lam_start, lam_stop)
            violating, end = self._find_violating_columns(indices, batch, start)
            if not len(violating):
                return indices, batch, end
            if len(violating) > 2 * len(indices):
                lam_stop = (lam_stop + min(start.lam, 2 * batch.lam[0])) / 2
            else:
                working_mask[violating] = True
        raise FastPathError

    def _compute_magnitudes(self, correlations: Array, indices: Array | slice = slice(None)) -> Array:
        """Return the absolute `correlations` of the columns `indices`, or 0 where their sign is excluded."""
        excluded_signs = self.excluded_signs[indices]
        magnitudes = np.abs(correlations)
        return magnitudes * (correlations * excluded_signs <= 0) if excluded_signs.any() else magnitudes

    def _compute_tolerances(self, coefs: Array) -> Array:
        """Return the certificate's tolerance for a correlation at each knot, as a column."""
        return CERTIFIED_TOLERANCE.data * (self.quadratic.y_norm + np.abs(coefs).sum(axis=1, keepdims=True))

    def _check_kkt_conditions(
        self, indices: Array, gram: Array, batch: KnotBatch, start_signs: Array
    ) -> None:
        """Raise FastPathError unless the KKT conditions hold at both ends of every segment."""
        lam, coefs, columns, new_signs = batch
        signs = np.empty(coefs.shape, np.int8)  # on the segment above each knot
        signs[:] = start_signs
        for knot_index, (column, sign) in enumerate(zip(columns.tolist(), new_signs.tolist())):
            signs[knot_index + (sign == 0) :, column] = sign  # an entering column is at its bound too
        chunk_size = 1 + CHUNK_ENTRIES // len(indices)
        products = coefs @ gram
        for start in range(0, len(lam), chunk_size):
            chunk = slice(start, start + chunk_size)
            chunk_signs = signs[chunk]
            bounds = lam[chunk, None] * self.penalty_weights[indices]
            correlations = self.correlations[indices] - products[chunk]
            magnitudes = self._compute_magnitudes(correlations, indices)
            tolerances = self._compute_tolerances(coefs[chunk])
            is_feasible = magnitudes < bounds * (1 - CORRELATION_TIE_TOLERANCE) - tolerances
            if chunk.stop >= len(lam):
                is_feasible[-1] = magnitudes[-1] <= bounds[-1] + tolerances[-1]
            is_optimal = np.abs(correlations - bounds * chunk_signs) <= tolerances
            is_optimal &= coefs[chunk] * chunk_signs >= 0
            support_mask = (chunk_signs != 0) | self.unpenalized_mask[indices]
            if not ((support_mask & is_optimal) | (~support_mask & is_feasible)).all():
                raise FastPathError

    def _screen_columns(self, start: _Checkpoint, signs: Array, lam_min: float) -> tuple[Array, float]:
        """Return the mask of the next working set, and the lam down to which it should suffice."""
        support_mask = (signs != 0) | self.unpenalized_mask
        entry_lams = np.divide(
            self._compute_magnitudes(start.correlations),
            self.penalty_weights,
            out=np.zeros(len(signs)),
            where=~support_mask,
        )
        added_count = max(MIN_SCREENED_COLUMNS, int(np.count_nonzero(support_mask)) // 2)
        if added_count >= np.count_nonzero(~support_mask):
            return np.ones(len(signs), bool), lam_min
        threshold = float(np.partition(entry_lams, -added_count)[-added_count])
        lam = min(start.lam, 2 * float(entry_lams.max()))
        lam_stop = min(threshold + SCREENING_MARGIN * (lam - threshold), MAX_BATCH_LAM_RATIO * lam)
        if start.is_proportional or lam_stop < FINAL_BATCH_LAM_RATIO * lam_min:
            lam_stop = lam_min
        return support_mask | (entry_lams >= threshold), lam_stop

    def _find_violating_columns(
        self, indices: Array, batch: KnotBatch, start: _Checkpoint
    ) -> tuple[Array, _Checkpoint]:
        """Return the columns outside `indices` that reach their bound in `batch`, and the batch's endpoint.

        Each residual is a convex combination of those at the two ends, plus a remainder that changes a
        correlation by at most its norm. This bound excludes most columns, and the others are tested directly.
        """
        design = self.quadratic.design
        lam = batch.lam
        b = batch.coefs / self.column_scales[indices]
        sqrt_weights = design.sqrt_weights
        responses = sqrt_weights * (self.quadratic.y + (b @ design.column_means[indices])[:, None])
        residuals = responses - (design.get_weighted_columns(indices) @ b.T).T
        last_residual = design.center_values(
            np.divide(residuals[-1], sqrt_weights, out=np.zeros(design.n), where=sqrt_weights > 0)
        )
        correlations = design.rmatvec(last_residual) / self.column_scales
        tolerances = self._compute_tolerances(batch.coefs)
        deviation = np.abs(correlations - lam[-1] / start.lam * start.correlations).max()
        end = _Checkpoint(lam[-1], last_residual, correlations, deviation <= tolerances[-1, 0])

        end_violations = (
            self._compute_magnitudes(correlations) - lam[-1] * self.penalty_weights - tolerances[-1]
        )
        test_mask = end_violations > 0
        bound_factor = 1 - CORRELATION_TIE_TOLERANCE
        if len(lam) > 1:
            first_lam = lam[0] if start.lam == np.inf else start.lam
            fractions = (lam[:-1] - lam[-1]) / (first_lam - lam[-1])
            residual_change = sqrt_weights * (start.residual - last_residual)
            remainders = residuals[:-1] - fractions[:, None] * residual_change - residuals[-1]
            remainder_bound = ((np.linalg.norm(remainders, axis=1) + 2 * tolerances[:-1, 0]) / lam[:-1]).max()
            at_last_knot = correlations + fractions[-1] * (start.correlations - correlations)
            max_ratios = np.maximum(np.abs(start.correlations) / first_lam, np.abs(at_last_knot) / lam[-2])
            test_mask |= max_ratios + remainder_bound >= self.penalty_weights * bound_factor
        test_mask[indices] = False
        tested = np.flatnonzero(test_mask)
        products = design.get_weighted_columns(tested).T @ residuals[:-1].T
        magnitudes = self._compute_magnitudes(products.T, tested) / self.column_scales[tested]
        bounds = lam[:-1, None] * self.penalty_weights[tested] * bound_factor - tolerances[:-1]
        is_violating = (magnitudes >= bounds).any(axis=0) | (end_violations[tested] > 0)
        return tested[is_violating], end
