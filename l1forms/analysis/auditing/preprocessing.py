"""Hypotheses about the columns and the intercept, and the canonical problem that each one implies."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.optimize import brentq

from l1forms.analysis import measures
from l1forms.analysis.auditing.report import Cause, InterceptMode
from l1forms.analysis.auditing.reported_values import ReportedCoefficients
from l1forms.analysis.column_scaling import ColumnScaling
from l1forms.linalg.factorization import replace_zeros
from l1forms.linalg.operators.selection import SelectionOperator
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr
from l1forms.modeling.canonical_model import CanonicalModel
from l1forms.modeling.model import Model
from l1forms.problem.least_squares import QuadraticModel
from l1forms.problem.penalties import GroupPenalty, StructuredPenalty
from l1forms.problem.problem import Problem
from l1forms.utils.arrays import EPS
from l1forms.utils.typing import Array

INTERCEPT_ROUNDING = 64 * EPS  # relative to the means of y and of the columns
ROOT_RELATIVE_TOLERANCE = 1e-15  # of the estimate of a penalized intercept
ROOT_ABSOLUTE_TOLERANCE = 1e-300  # brentq requires a positive value

type ModelFactory = Callable[..., Model]  # takes the terms, and keyword arguments of Model to override


class PreprocessingHypothesis(NamedTuple):
    """How the columns and the intercept were treated."""

    standardize: bool
    intercept: InterceptMode
    coef_scaling: ColumnScaling | None = None  # set if the coefficients refer to the scaled columns
    variant: Cause | None = None  # set if the terms or the constraints differ from those declared


class PreprocessedData:
    """The problem of one hypothesis, with the reported values as its canonical coefficients `b`.

    A penalized intercept is `b[0]`. Otherwise `intercept` is the reported value to test, or None.
    """

    def __init__(
        self,
        hypothesis: PreprocessingHypothesis,
        canonical: CanonicalModel,
        problem: Problem,
        reported: ReportedCoefficients,
    ) -> None:
        self.hypothesis = hypothesis
        self.problem = problem
        self.quadratic = problem.quadratic
        self.design = problem.design
        self.intercept = reported.intercept
        self.intercept_rounding_error = reported.intercept_rounding_error
        columns = canonical.columns
        coef = reported.coef.copy()
        rounding_errors = reported.rounding_errors.copy()
        if hypothesis.coef_scaling:
            sd_ratio = hypothesis.coef_scaling.compute_sd_ratio(self.design.weight_sum)
            coef = coef / columns.scale / sd_ratio
            rounding_errors = rounding_errors / columns.scale / sd_ratio
        for factor in columns.factors:
            # If the model fixes the first level at 0, move its reported value into the intercept.
            baseline = coef[factor.start]
            if baseline and columns.source_indices is not None and columns.source_indices[factor.start] < 0:
                if self.intercept is not None:
                    self.intercept += baseline
                self.intercept_rounding_error += rounding_errors[factor.start]
                coef[factor.span] -= baseline
                rounding_errors[factor.span] += rounding_errors[factor.start]
        self.b = columns.from_user(coef)
        self.rounding_errors = columns.difference_from_user(rounding_errors)
        self.origin_size = measures.compute_origin_size(columns)
        self.tie_violation = 0.0  # rows of a signal at the same position must have the same value
        if columns.aggregated_rows:
            self.tie_violation = float(np.abs(coef - columns.to_user(self.b)).max())

        is_penalized = hypothesis.intercept is InterceptMode.PENALIZED
        self.is_intercept_estimated = is_penalized and self.intercept is None
        if is_penalized:
            self.b = np.append(self.intercept or 0.0, self.b)
            self.rounding_errors = np.append(self.intercept_rounding_error, self.rounding_errors)
        if self.is_intercept_estimated:
            self.b[0] = self._estimate_penalized_intercept()
        if is_penalized or hypothesis.intercept is InterceptMode.MISREPORTED:
            self.intercept = None

    def _estimate_penalized_intercept(self) -> float:
        """Return the root b0 of n (mean - b0) = lam dP/db0, with lam from -b'gradient = lam degree P."""
        design = self.design
        fitted = self.quadratic.compute_fitted(self.b)
        residual = self.quadratic.y - fitted
        mean = float(design.compute_mean(residual))
        penalty = next(
            penalty
            for penalty in self.problem.penalties
            if penalty.operator.abs_rmatvec(np.ones(penalty.operator.shape[0]))[0]
        )
        scaled_norm = penalty.degree * penalty.compute_value(penalty.operator.matvec(self.b))
        if not scaled_norm:
            return mean

        def compute_kkt_residual(intercept: float) -> float:
            lam = fitted @ design.apply_weights(residual - intercept) / scaled_norm
            subgradient = np.sign(mean) if penalty.has_kink else 2 * intercept
            return design.weight_sum * (mean - intercept) - lam * subgradient

        residual_at_zero = compute_kkt_residual(0.0)
        residual_at_mean = compute_kkt_residual(mean)
        if not residual_at_zero * residual_at_mean < 0:
            return 0.0 if abs(residual_at_zero) < abs(residual_at_mean) else mean
        return brentq(
            compute_kkt_residual,
            0.0,
            mean,
            xtol=ROOT_ABSOLUTE_TOLERANCE,
            rtol=ROOT_RELATIVE_TOLERANCE,
            disp=False,
        )

    @cached_property
    def norms(self) -> tuple[float, ...]:
        """Each term's value P, assuming that `b` is a minimizer."""
        return measures.GradientAnalyzer(self.problem, self.origin_size).estimate_norms(self.b)

    def bound_norm_changes(self, coef_changes: Array) -> list[float]:
        """Return the largest change in each P if `b` changes by at most `coef_changes`."""
        return measures.bound_norm_changes(self.problem, self.b, coef_changes)

    @property
    def is_implausible(self) -> bool:
        """Whether `b` has a much larger residual than 0 has, which only constraints can cause."""
        if self.problem.constraints is not None:
            return False
        quadratic = self.quadratic
        max_residual_norm = 2 * quadratic.y_norm + self.design.column_norms @ self.rounding_errors
        residual = quadratic.y - quadratic.compute_fitted(self.b)
        return quadratic.design.compute_norm(residual) > max_residual_norm

    @property
    def stationarity_residual(self) -> float:
        """The norm of the Lagrangian's gradient on the face of `b`, minimized over the lams.

        It needs no solve, so it orders and prunes the search.
        """
        return self._stationarity_fit[0]

    @property
    def stationary_lams(self) -> Array:
        """The lams that attain `stationarity_residual`. They may be negative."""
        return self._stationarity_fit[1]

    @cached_property
    def _stationarity_fit(self) -> tuple[float, Array]:
        penalties = self.problem.penalties
        term_rows = [penalty.operator.matvec(self.b) for penalty in penalties]
        active_masks = [
            (penalty.compute_group_norms(rows) == 0) & penalty.has_kink
            for penalty, rows in zip(penalties, term_rows)
        ]
        basis = replace(self.problem, constraints=None).stack_active_rows(active_masks).basis
        scales = replace_zeros(basis.abs_rmatvec(self.design.column_norms))
        penalty_gradients = [
            basis.rmatvec(penalty.operator.rmatvec(penalty.compute_subgradient(rows))) / scales
            for penalty, rows in zip(penalties, term_rows)
        ]
        gradient = basis.rmatvec(self.quadratic.compute_gradient(self.b)) / scales
        if not (penalty_gradients and len(gradient)):
            return float(np.linalg.norm(gradient)), np.zeros(len(penalties))
        direction_norms = replace_zeros(np.linalg.norm(penalty_gradients, axis=1))
        directions = np.transpose(penalty_gradients) / direction_norms
        coordinates = np.linalg.lstsq(directions, gradient)[0]
        return float(np.linalg.norm(gradient - directions @ coordinates)), -coordinates / direction_norms

    @cached_property
    def direction_residual(self) -> float:
        """The `stationarity_residual`, also minimized over the group weights.

        It is `inf` if the face has too few dimensions for a small value to be evidence.
        """
        penalties = self.problem.penalties
        penalty = penalties[0] if len(penalties) == 1 else None
        if isinstance(penalty, GroupPenalty) and isinstance(penalty.operator, SelectionOperator):
            column_indices = penalty.operator.columns
            subgradient = penalty.compute_subgradient(penalty.operator.matvec(self.b))
            support = (subgradient != 0) & (np.abs(subgradient) < 1)
            if support.any() and np.bincount(column_indices).max() == 1:
                gradient = self.quadratic.compute_gradient(self.b)[column_indices]
                tangent = gradient - subgradient * penalty.compute_group_products(subgradient, gradient)
                scaled_tangent = tangent / replace_zeros(self.design.column_norms)[column_indices]
                return float(np.linalg.norm(scaled_tangent[support]))
        distinct_count = len(np.unique(self.b[self.b != 0]))
        return self.stationarity_residual if distinct_count > len(penalties) else np.inf

    def compute_intercept_error(self, exact_coef: Array) -> tuple[float, float]:
        """Return the distance from `intercept` to the optimal one for `b`, and its rounding tolerance."""
        if self.intercept is None:
            return 0.0, 0.0
        quadratic = self.quadratic
        offsets = np.abs(self.design.shift + self.design.column_means)
        error = abs(self.intercept - quadratic.compute_intercept(self.b))
        if self.hypothesis.coef_scaling:  # the scaled columns may also have been centered
            error = min(error, abs(self.intercept - quadratic.y_mean))
        float_error = INTERCEPT_ROUNDING * (abs(quadratic.y_mean) + offsets @ np.abs(exact_coef))
        tolerance = self.intercept_rounding_error + float(offsets @ self.rounding_errors)
        return max(error - float_error, 0.0), tolerance


def build_preprocessed_data(
    model: Model, reported: ReportedCoefficients, build_model: ModelFactory | None
) -> list[PreprocessedData]:
    """Return the data as declared, then each plausible alternative by increasing stationarity residual.

    Without `build_model`, as for a signal, there are no alternatives.
    """
    canonical = model.canonical
    declared_intercept = canonical.problem.design.has_intercept
    declared_hypothesis = _make_hypothesis(canonical.columns.scale is not None, declared_intercept)
    declared = PreprocessedData(declared_hypothesis, canonical, canonical.problem, reported)
    if build_model is None:
        return [declared]
    acts_on_coef = [all(summand.D is None for _, summand in term.summands) for term in model.terms]
    intercept_error, intercept_tolerance = declared.compute_intercept_error(declared.b)
    alternatives = []
    for standardize, has_intercept in product((False, True), (True, False)):
        base = _make_hypothesis(standardize, has_intercept)
        hypotheses = []
        if base == declared_hypothesis:
            canonical = model.canonical
        else:
            canonical = build_model(model.terms, standardize=standardize, intercept=has_intercept).canonical
            hypotheses.append(base)
        if has_intercept and intercept_error > intercept_tolerance:
            hypotheses.append(base._replace(intercept=InterceptMode.MISREPORTED))
        if standardize and (has_intercept or not declared_intercept):
            hypotheses += [base._replace(coef_scaling=scaling) for scaling in ColumnScaling]
        problem = canonical.problem
        alternatives += [
            PreprocessedData(hypothesis, canonical, problem, reported) for hypothesis in hypotheses
        ]
        if not has_intercept and any(acts_on_coef) and problem.constraints is None:
            hypothesis = base._replace(intercept=InterceptMode.PENALIZED)
            augmented_problem = _prepend_ones_column(problem, acts_on_coef)
            alternatives.append(PreprocessedData(hypothesis, canonical, augmented_problem, reported))
    plausible = [data for data in alternatives if not data.is_implausible]
    return [declared, *sorted(plausible, key=lambda data: data.stationarity_residual)]


def _make_hypothesis(standardize: bool, has_intercept: bool) -> PreprocessingHypothesis:
    return PreprocessingHypothesis(standardize, InterceptMode.FREE if has_intercept else InterceptMode.NONE)


def _prepend_ones_column(problem: Problem, acts_on_coef: list[bool]) -> Problem:
    """Return the problem for [1 X]. The terms marked in `acts_on_coef` penalize the new coefficient."""
    design = problem.design
    ones = np.ones((design.n, 1))
    X = (
        sp.hstack([sp.csc_array(ones), design.matrix])
        if design.is_sparse
        else np.hstack([ones, design.matrix])
    )
    penalties = tuple(map(_prepend_penalty_column, problem.penalties, acts_on_coef))
    return Problem(QuadraticModel(X, problem.quadratic.y, design.weights), penalties)


def _prepend_penalty_column(penalty: StructuredPenalty, is_penalized: bool) -> StructuredPenalty:
    """Return `penalty` with a new first coefficient, of weight 1 if `is_penalized` and 0 otherwise."""
    new_block = sp.csr_array(np.ones((1 if is_penalized else 0, 1)))
    D = sp.block_diag([new_block, penalty.operator.matrix], "csr")
    penalty = replace(penalty, operator=detect_operator(to_canonical_csr(D)), penalized_mask=None)
    if is_penalized and isinstance(penalty, GroupPenalty):
        return replace(penalty, group_sizes=np.append(1, penalty.group_sizes))
    return penalty
