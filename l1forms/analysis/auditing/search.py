"""The search over preprocessing and parameter hypotheses.

A minimizer at any lam also solves the constrained form at its own norm. One solve at that norm, the
reference solution, therefore shows whether a preprocessing hypothesis can match, and at which lam. Only the
parameter hypotheses near that lam are then solved.
"""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from l1forms.analysis.auditing.distance import Distance, compute_distance
from l1forms.analysis.auditing.findings import Finding, Priority, list_causes
from l1forms.analysis.auditing.parameters import MAX_LOG_RATIO, ParameterHypothesis
from l1forms.analysis.auditing.preprocessing import PreprocessedData
from l1forms.analysis.auditing.report import MAX_APPROXIMATE_ERROR, Agreement, Audit, Cause, Match
from l1forms.analysis.auditing.reported_values import estimate_rounding_errors
from l1forms.errors import InputError, SolveError
from l1forms.optimality.pipeline import Solution, solve_problem
from l1forms.optimality.warm_start import solve_with_warm_start
from l1forms.problem.problem import Candidate, Hyperparameters
from l1forms.solvers.registry import is_small

MIN_IMPROVEMENT_FACTOR = 20.0  # by which an approximate alternative must be closer than the claimed model
STATIONARITY_TOLERANCE = 1e-6  # direction residual / fitted distance, below which b is stationary
TIED_DISTANCE_FACTOR = 1.5  # approximate findings within this factor of the best are reported too
DISTANCE_RESOLUTION = 100  # distances below tol * ||y|| / this are ranked as equal
PRUNING_FACTOR = 10  # after a match, hypotheses whose stationarity residual is this much larger are skipped
MAX_SUBOPTIMALITY = 4 * MAX_APPROXIMATE_ERROR  # at the reference solution, for a hypothesis to be pursued
TIED_LOG_RATIO_FACTOR = 1.05
TIED_LOG_RATIO_TOLERANCE = 1e-9
ACTIVE_BOUND_TOLERANCE = 1e-4  # the relative distance within which a norm equals the claimed radius

MAX_ROUNDING_RATIO = 1 + 1e-6  # of a rounded match at the claimed values
MAX_ESTIMATED_ROUNDING_RATIO = 1.5  # of a rounded match at radii estimated from the rounded coefficients
MAX_REFINABLE_ROUNDING_RATIO = 1e3  # above this, adjusting the radii cannot give a rounded match
RADIUS_STEP_FRACTION = 1 / 8  # of a norm's rounding error, for a finite difference
MAX_WARM_START_SUPPORT = 2  # non-zeros per row of X; a denser start only enlarges the working set
MIN_CLAIMED_DIGITS = 3  # a claimed lam or radius is assumed to have at least this many significant digits


class HypothesisSearch:
    """Finds the hypotheses that explain the coefficients. `datasets[0]` is the data as declared."""

    def __init__(self, datasets: list[PreprocessedData], claim: ParameterHypothesis, tol: float) -> None:
        self.declared = datasets[0]
        self.alternatives = datasets[1:]
        self.claim = claim
        self.tol = tol
        self._solution_cache: dict[tuple[int, Hyperparameters], Solution] = {}

    def add_alternatives(self, datasets: list[PreprocessedData]) -> None:
        """Include `datasets` in the next `build_report`, which reuses the cached solutions."""
        self.alternatives = sorted(self.alternatives + datasets, key=lambda data: data.stationarity_residual)

    def build_report(self) -> Audit:
        """Run the search, and return the best findings."""
        claimed_distance = self._compute_claimed_distance()
        findings = [
            finding for finding in self._iter_findings() if self._is_plausible(finding, claimed_distance)
        ]
        findings.sort(key=lambda finding: finding.sort_key)
        best = findings[0] if findings else None
        causes: tuple[str, ...]
        if (best is None or best.priority is Priority.INCONCLUSIVE) and self._assumes_slack_bound_active():
            causes = (Cause.SLACK_BOUND.value,)
            matches = [best.match] if best is not None and best.agreement is Agreement.EXACT else []
        elif best is None:
            causes = (Cause.UNKNOWN.value,)
            matches = []
        else:
            causes = best.match.causes
            is_claim_confirmed = not best.total_cost and best.agreement is not Agreement.APPROXIMATE
            candidates = [best] if is_claim_confirmed else findings
            matches = [finding.match for finding in candidates if _is_tied(finding, best)]
        return Audit(causes, tuple(matches), claimed_distance.relative_error, not self.claim.is_empty)

    def _compute_claimed_distance(self) -> Distance:
        if not self.claim.is_empty:
            return self._evaluate_hypothesis(self.declared, self.claim).distance
        try:
            return compute_distance(self.declared, self._solve_reference(self.declared))
        except InputError:  # the coefficients' norm is below the minimum feasible radius
            return Distance(np.inf, np.inf, np.inf, np.inf)

    def _is_plausible(self, finding: Finding, claimed_distance: Distance) -> bool:
        """Return whether `finding` may be reported. An approximate one needs evidence of early stopping."""
        if finding.agreement is not Agreement.APPROXIMATE:
            return True
        fitted_distance = finding.distance.fitted_distance
        # Coefficients that are stationary on their face are the exact solution of some other model.
        if self.declared.direction_residual <= STATIONARITY_TOLERANCE * fitted_distance:
            return False
        if finding.total_cost and MIN_IMPROVEMENT_FACTOR * fitted_distance > claimed_distance.fitted_distance:
            return False
        return finding.distance.relative_error <= MAX_APPROXIMATE_ERROR

    def _assumes_slack_bound_active(self) -> bool:
        """Return whether a slack bound was met with equality, or claimed to have a positive multiplier."""
        declared = self.declared
        values = self.claim.values
        if not any(values.radius):
            return False
        iterate = self._solve_cached(declared, self.claim.to_canonical(declared)[-1]).iterate
        norm_errors = declared.bound_norm_changes(declared.rounding_errors)
        for term_index, radius in enumerate(values.radius):
            if radius and iterate.lam[term_index] == 0:
                margin = ACTIVE_BOUND_TOLERANCE * radius + norm_errors[term_index]
                is_slack = iterate.compute_norm(declared.problem, term_index) < radius - 2 * margin
                is_on_boundary = abs(declared.norms[term_index] - radius) <= margin
                if is_slack and (values.lam[term_index] or is_on_boundary):
                    return True
        return False

    def _iter_findings(self) -> Iterator[Finding]:
        """Yield the findings of each dataset, until a match makes the remaining ones implausible."""
        residual_floor = PRUNING_FACTOR * self.tol * self.declared.quadratic.y_norm
        max_residual = np.inf
        for data in [self.declared, *self.alternatives]:
            if data is not self.declared and data.stationarity_residual > max_residual:
                return
            for finding in self._iter_dataset_findings(data):
                yield finding
                is_match = (
                    finding.priority is not Priority.INCONCLUSIVE or finding.agreement is Agreement.EXACT
                )
                if is_match and self.alternatives:
                    max_residual = min(
                        max_residual, PRUNING_FACTOR * data.stationarity_residual + residual_floor
                    )

    def _iter_dataset_findings(self, data: PreprocessedData) -> Iterator[Finding]:
        """Yield the finding at the coefficients' own norms, then those at the claimed values."""
        reference = None
        with suppress(InputError, SolveError):
            reference = self._solve_reference(data)
            yield self._build_finding(data, self.claim.clear_values(data.hypothesis), [reference])
        if self.claim.is_empty:
            return
        for parameters in self._select_parameter_hypotheses(data, reference):
            with suppress(InputError, SolveError):
                yield self._evaluate_hypothesis(data, parameters, reference)

    def _select_parameter_hypotheses(
        self, data: PreprocessedData, reference: Solution | None
    ) -> list[ParameterHypothesis]:
        """Return the two hypotheses nearest to `reference`, their ties, and the declared claim."""
        required = [self.claim] if data is self.declared else []
        if reference is None:
            return required
        if (
            not data.rounding_errors.any()
            and compute_distance(data, reference).suboptimality > MAX_SUBOPTIMALITY
        ):
            return required
        log_ratios = {
            parameters: parameters.compute_log_ratio(data, reference)
            for parameters in self.claim.iter_alternatives(data.hypothesis)
        }
        second_smallest = max(sorted(log_ratios.values())[:2])
        threshold = min(TIED_LOG_RATIO_FACTOR * second_smallest + TIED_LOG_RATIO_TOLERANCE, MAX_LOG_RATIO)
        return [
            parameters
            for parameters, log_ratio in log_ratios.items()
            if parameters in required or log_ratio <= threshold
        ]

    def _solve_cached(
        self, data: PreprocessedData, hyperparameters: Hyperparameters, warm_start: Solution | None = None
    ) -> Solution:
        """Solve the problem of `data`, starting from `warm_start` or else from the audited coefficients."""
        key = (id(data.problem), hyperparameters)
        if key not in self._solution_cache:
            candidate = (
                warm_start.iterate.to_candidate() if warm_start else self._make_start(data, hyperparameters)
            )
            self._solution_cache[key] = (
                solve_problem(data.problem, hyperparameters)
                if candidate is None
                else solve_with_warm_start(data.problem, hyperparameters, candidate)
            )
        return self._solution_cache[key]

    def _make_start(self, data: PreprocessedData, hyperparameters: Hyperparameters) -> Candidate | None:
        """Return the audited coefficients, with their own multipliers if they are stationary."""
        is_stationary = self._is_stationary(data)
        if not is_stationary and np.count_nonzero(data.b) > MAX_WARM_START_SUPPORT * data.design.n:
            return None
        estimates = (np.abs(data.stationary_lams) * is_stationary).tolist()
        lams = [estimate if lam is None else lam for lam, estimate in zip(hyperparameters.lam, estimates)]
        return Candidate(data.b, lams)

    def _is_stationary(self, data: PreprocessedData) -> bool:
        return data.stationarity_residual <= self.tol * data.quadratic.y_norm

    def _solve_reference(self, data: PreprocessedData) -> Solution:
        """Return the solution at the coefficients' own norms, or a solution that rules out a match."""
        solution = self._screen_wide_problem(data)
        if solution is not None:
            return solution
        solution = self._solve_cached(data, Hyperparameters((None,) * len(data.norms), data.norms))
        distance = compute_distance(data, solution)
        is_refinable = 1 < distance.rounding_ratio < MAX_REFINABLE_ROUNDING_RATIO and any(data.norms)
        if distance.relative_error <= self.tol or not is_refinable:
            return solution
        refined = self._refine_radii(data, solution)
        return (
            refined if compute_distance(data, refined).rounding_ratio < distance.rounding_ratio else solution
        )

    def _screen_wide_problem(self, data: PreprocessedData) -> Solution | None:
        """Return the solution at lam = |b'gradient| / (degree P) if b is far from it, and otherwise None.

        For a large, wide X this avoids the solve at the norm of b, which is slow if that bound is slack.
        """
        problem = data.problem
        is_large_and_wide = data.design.p > data.design.n and not is_small(problem)
        if not is_large_and_wide or len(problem.penalties) != 1 or problem.constraints:
            return None
        if self._is_stationary(data) or not data.norms[0]:
            return None
        gradient = data.quadratic.compute_gradient(data.b)
        lam = abs(data.b @ gradient) / (problem.penalties[0].degree * data.norms[0])
        solution = self._solve_cached(data, Hyperparameters((float(lam),), (None,)))
        return solution if compute_distance(data, solution).suboptimality > MAX_SUBOPTIMALITY else None

    def _refine_radii(self, data: PreprocessedData, solution: Solution) -> Solution:
        """Return the solution after one Gauss-Newton step on the radii, which rounding has perturbed."""
        hyperparameters = Hyperparameters((None,) * len(data.norms), data.norms)
        coef = solution.iterate.coef
        steps = RADIUS_STEP_FRACTION * np.minimum(data.bound_norm_changes(data.rounding_errors), data.norms)
        perturbed_coefs = []
        for term_index, (norm, step) in enumerate(zip(data.norms, steps)):
            perturbed = hyperparameters.replace_term(term_index, radius=norm - step)
            perturbed_coefs.append(self._solve_cached(data, perturbed, solution).iterate.coef)
        weights = 1 / np.where(data.rounding_errors > 0, data.rounding_errors, np.inf)
        jacobian = ((np.array(perturbed_coefs) - coef) * weights).T
        radii = data.norms - steps * np.linalg.lstsq(jacobian, (data.b - coef) * weights)[0]
        refined = Hyperparameters(hyperparameters.lam, tuple(radii.clip(0).tolist()))
        return self._solve_cached(data, refined, solution)

    def _evaluate_hypothesis(
        self, data: PreprocessedData, parameters: ParameterHypothesis, reference: Solution | None = None
    ) -> Finding:
        """Solve at `parameters`. If that is only approximate, test whether the claimed values are rounded."""
        solutions = [
            self._solve_cached(data, hyperparameters, reference)
            for hyperparameters in parameters.to_canonical(data)
        ]
        finding = self._build_finding(data, parameters, solutions)
        if reference is not None and finding.agreement is Agreement.APPROXIMATE:
            rounded = self._build_finding(data, parameters, [reference], is_claim_rounded=True)
            if rounded.agreement is Agreement.ROUNDED and _agrees_to_last_digit(
                rounded.match, parameters.values
            ):
                return rounded
        return finding

    def _build_finding(
        self,
        data: PreprocessedData,
        parameters: ParameterHypothesis,
        solutions: list[Solution],
        *,
        is_claim_rounded: bool = False,
    ) -> Finding:
        """Compare the coefficients with the farthest of `solutions`."""
        distances = [compute_distance(data, solution) for solution in solutions]
        distance = Distance(*np.max(distances, axis=0).tolist())
        are_radii_estimated = parameters.is_empty or is_claim_rounded
        max_rounding_ratio = MAX_ESTIMATED_ROUNDING_RATIO if are_radii_estimated else MAX_ROUNDING_RATIO
        if distance.relative_error <= self.tol:
            agreement = Agreement.ROUNDED if is_claim_rounded else Agreement.EXACT
        elif distance.rounding_ratio <= max_rounding_ratio and data.rounding_errors.any():
            agreement = Agreement.ROUNDED
        else:
            agreement = Agreement.APPROXIMATE

        iterate = solutions[0].iterate
        lam_units, radius_units = parameters.compute_units(data)
        lams = tuple(float(lam / unit) for lam, unit in zip(iterate.lam, lam_units))
        radii = tuple(
            iterate.compute_norm(data.problem, index) / unit for index, unit in enumerate(radius_units)
        )
        preprocessing = data.hypothesis
        causes = list_causes(self.declared.hypothesis, self.claim, preprocessing, parameters, agreement)
        match = Match(
            loss=parameters.loss.value,
            standardize=preprocessing.standardize,
            scaling=parameters.scaling.value if preprocessing.standardize else None,
            intercept=preprocessing.intercept.value,
            lam=lams[0] if len(lams) == 1 else lams,
            radius=radii[0] if len(radii) == 1 else radii,
            agreement=agreement.value,
            error=distance.relative_error,
            causes=tuple(cause.value for cause in causes),
        )
        min_distance = self.tol * self.declared.quadratic.y_norm / DISTANCE_RESOLUTION
        distance = distance._replace(fitted_distance=max(distance.fitted_distance, min_distance))
        return Finding(match, distance, uses_claimed_values=parameters.is_empty == self.claim.is_empty)


def _is_tied(finding: Finding, best: Finding) -> bool:
    """Return whether `finding` explains the coefficients about as well as `best`."""
    if finding.uses_claimed_values != best.uses_claimed_values or finding.agreement is not best.agreement:
        return False
    if finding.agreement is not Agreement.APPROXIMATE:
        return True
    return finding.effective_distance <= TIED_DISTANCE_FACTOR * best.effective_distance


def _agrees_to_last_digit(match: Match, claimed_values: Hyperparameters) -> bool:
    """Return whether each of `claimed_values` is the corresponding value of `match`, rounded."""
    for claimed, actual in zip(
        claimed_values.lam + claimed_values.radius, np.append(match.lam, match.radius)
    ):
        if claimed is not None:
            rounding_error = estimate_rounding_errors(np.array([claimed]), MIN_CLAIMED_DIGITS)[0]
            if not abs(claimed - actual) <= rounding_error:
                return False
    return True
