"""The search for the multiplier of one term, over certified solutions of its penalized form.

P(lam) does not increase, and is smooth on each face, where its derivative is exact. Newton's method therefore
finds a root of P(lam) = radius to rounding error. Two cases remain:

- P is constant on an interval of lam, as it is beyond lam_max. Every lam there is a multiplier, and Newton's
  method from outside the interval finds its ends.
- No floating-point lam meets the radius, because P jumps where the minimizer is not unique, or the radius is
  tiny. The multiplier is then known, and a radius on one summand selects the minimizer.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from l1forms.errors import InputError, SolveError
from l1forms.optimality.sums.optimum import SumOptimum
from l1forms.problem.problem import Hyperparameters
from l1forms.solvers.multiplier_search import Bracket, NormEvaluation, find_multiplier
from l1forms.utils.arrays import EPS

if TYPE_CHECKING:
    from l1forms.optimality.sums.route import SumRoute

MAX_STEPS = 200
MAX_LAM_RATIO = 10.0  # of consecutive values of lam, while the root is not bracketed
MIN_RELATIVE_LAM = 1e-4  # of the first lam; below it the search tests lam = 0
MAX_LAM_ERROR = 64 * EPS  # relative, of a multiplier that needs no further step
MIN_RELATIVE_STEP = 8 * EPS  # of lam
MIN_SUBLINEAR_RATIO = 4.0  # of P to the radius, above which P is modeled as 1 / lam²
PROBE_STEP = 1e-6  # relative to lam, of the solve that tests whether P is constant
MAX_LAM_RANGE = 1e8  # of the values of lam at which P is constant, beyond which the interval reaches 0 or inf
APPROACH_MARGIN = 1e-3  # of a Newton step toward the end of an interval, by which it stops short
MIN_MARGIN = 2e-7  # relative to lam; nearer to the end, non-zero groups are too small to resolve
OVERSHOOT_FRACTION = 0.1  # of such a step, which is taken back if it enters the interval
MAX_FINAL_STEP = 5e-7  # relative to lam; the error of such a Newton step is its square
# If P only tends to its limit, the excess is c / lam² and a Newton step tends to lam / 2. These bound
# |step / lam - 1/2|, for the search to take longer steps and to conclude that no lam attains the limit.
NEAR_ASYMPTOTE_TOLERANCE = 0.05
ASYMPTOTE_TOLERANCE = 1e-3


class _Distance(NamedTuple):
    """Whether a lam is outside the interval on which P has a given value, and the Newton step toward it."""

    is_outside: bool
    step: float


@dataclass
class MultiplierSearch:
    """Solves with the term `term_index` penalized. Each solve starts from the previous one, `latest`."""

    route: SumRoute
    hyperparameters: Hyperparameters
    term_index: int
    solver: str = "auto"
    latest: SumOptimum | None = None
    _ends: dict[int, SumOptimum] = field(default_factory=dict)  # of the bracket, by the sign of P - radius

    def solve_at(self, lam: float) -> SumOptimum:
        """Return the minimizer at `lam`. It reports the solver of the first solve."""
        hyperparameters = self.hyperparameters.replace_term(self.term_index, lam=float(lam))
        self.latest = self.route.solve_terms(hyperparameters, self.solver, self.latest)
        return self.latest

    def solve_at_radius(self, radius: float, initial_lam: float) -> SumOptimum:
        """Return the minimizer subject to P <= `radius`, with any valid multiplier."""
        index = self.term_index
        is_zero_tested = self.latest is not None and self.latest.lam[index] == 0
        is_refined = False
        if is_zero_tested and (inactive := self._solve_inactive(radius)):
            if inactive.measure_radius_error(index, radius) <= 1:
                return inactive
            self._ends[1] = inactive

        def evaluate_norm(lam: float) -> NormEvaluation[SumOptimum | None]:
            nonlocal is_zero_tested, is_refined
            is_zero_tested |= lam == 0
            optimum = self.solve_at(lam) if lam else self._solve_inactive(radius)
            if optimum is None:
                return NormEvaluation(None, np.inf, np.nan, is_final=False)
            norm = optimum.compute_norm(index)
            excess = norm - radius
            self._ends[1 if excess > 0 else -1] = optimum
            error = optimum.measure_radius_error(index, radius)
            if error <= 1 and (lam == 0 or is_refined):
                return NormEvaluation(optimum, excess, lam, is_final=True)
            rate = optimum.compute_decrease_rate(index)
            step = excess / rate if rate else np.copysign(np.inf, excess)
            is_final = error <= 1 and (not rate or abs(step) <= MAX_LAM_ERROR * lam)
            is_refined = error <= 1  # one more step removes what remains of the error in lam
            if -1 not in self._ends and norm > MIN_SUBLINEAR_RATIO * radius:
                step *= 2 * norm * (np.sqrt(norm / radius) - 1) / excess  # Newton's method on 1 / sqrt(P)
                step = min(step, MAX_LAM_RATIO**2 * lam)
            step = np.copysign(max(abs(step), MIN_RELATIVE_STEP * lam / 2), step)
            newton_lam = lam + step if lam + step > lam / MAX_LAM_RATIO else np.nan
            return NormEvaluation(optimum, excess, newton_lam, is_final)

        def select_safe_lam(bracket: Bracket) -> float:
            if bracket.lower:
                return np.sqrt(bracket.lower * bracket.upper)
            is_small = bracket.upper < MIN_RELATIVE_LAM * initial_lam
            return 0.0 if is_small and not is_zero_tested else bracket.upper / MAX_LAM_RATIO

        _, evaluation = find_multiplier(
            evaluate_norm, initial_lam, safeguard=select_safe_lam, max_steps=MAX_STEPS, negligible_lam=-1.0
        )
        if evaluation.is_final and evaluation.result is not None:
            return evaluation.result
        if len(self._ends) < 2:
            raise SolveError(f"No multiplier was found for the radius {radius:g}. Rescale the columns.")
        return self._solve_between_ends(radius)

    def _solve_inactive(self, radius: float) -> SumOptimum | None:
        """Return a minimizer at lam = 0, within `radius` if one is. Return None if there is no minimizer."""
        index = self.term_index
        try:
            optimum = self.solve_at(0.0)
        except InputError:  # the loss does not attain its infimum, so every radius binds
            return None
        if optimum.measure_radius_error(index, radius) <= 1:
            return optimum
        min_norms, coef = self.route.minimize_summand_norms(optimum, index)
        slack = radius - min_norms.sum()
        tolerance = optimum.compute_norm_tolerance(index, radius)
        if slack < -tolerance:
            return optimum
        if slack <= tolerance:  # at radius_max, radii on the summands would leave no interior
            expanded = optimum.expanded
            return replace(optimum, expanded=expanded.move_to_minimizer(expanded.hyperparameters, coef))
        radii = min_norms + slack / len(min_norms)
        return self.route.solve_with_summand_radii(optimum, dict(zip(self.route.spans[index], radii)))

    def _solve_between_ends(self, radius: float) -> SumOptimum:
        """Meet `radius` by false position on the radius of one summand, at the multiplier of the two ends."""
        index = self.term_index
        best = min(self._ends.values(), key=lambda end: end.measure_radius_error(index, radius))
        for _ in range(MAX_STEPS):
            if best.measure_radius_error(index, radius) <= 1:
                break
            low, high = (self._ends[sign].compute_summand_norms(index) for sign in (-1, 1))
            position = int(np.argmax(high - low))
            fraction = (radius - low.sum()) / (high.sum() - low.sum())
            summand_radius = low[position] + fraction * (high[position] - low[position])
            best = self._solve_with_summand_radius(self.route.spans[index][position], summand_radius)
            self._ends[1 if best.compute_norm(index) > radius else -1] = best
        return best

    def _solve_with_summand_radius(self, summand_index: int, radius: float) -> SumOptimum:
        """Constrain one summand, and take a secant step to the lam that equals its multiplier."""
        index = self.term_index

        def solve_with_lam(lam: float) -> tuple[SumOptimum, float]:
            start = self._ends[1].replace_lam(index, lam)
            optimum = self.route.solve_with_summand_radii(start, {summand_index: radius})
            return optimum, optimum.expanded.get_lam(summand_index) - lam

        lam = self._ends[1].lam[index]
        optimum, difference = solve_with_lam(lam)
        if abs(difference) <= MAX_LAM_ERROR * lam:
            return optimum
        optimum, next_difference = solve_with_lam(lam + difference)
        if next_difference == difference:
            return optimum
        return solve_with_lam(max(lam + difference**2 / (difference - next_difference), 0.0))[0]

    def find_interval_end(self, optimum: SumOptimum, direction: int) -> float:
        """Return the minimum (`direction` -1) or maximum (+1) lam at which P keeps its value at `optimum`."""
        index = self.term_index
        lam = optimum.lam[index]
        norm = optimum.compute_norm(index)
        if lam == 0 and direction < 0:
            return lam
        self.latest = optimum
        scale = lam or self.route.estimate_lam(index, norm)
        probe = self.solve_at(lam + direction * PROBE_STEP * scale)
        is_constant = abs(probe.compute_norm(index) - norm) <= probe.compute_norm_tolerance(index, norm)
        if not is_constant or probe.compute_decrease_rate(index):
            return lam
        return self.find_threshold(norm, scale * 2.0**direction, direction, inside_lam=lam)

    def find_threshold(self, norm: float, lam: float, direction: int, inside_lam: float) -> float:
        """Return the lower (`direction` -1) or upper (+1) end of the interval on which P = `norm`.

        The search starts at `lam`. `inside_lam` is in the interval, or is inf if the interval may be empty.
        """
        initial_lam = lam
        while not (evaluation := self._measure_distance(norm, lam)).is_outside:
            inside_lam = lam
            if lam == 0 or lam > MAX_LAM_RANGE * initial_lam:
                return np.inf if lam else 0.0
            lam = lam * MAX_LAM_RATIO**direction if lam * MAX_LAM_RANGE > initial_lam else 0.0

        previous_deviation = np.inf
        for _ in range(MAX_STEPS):  # `lam` is outside the interval
            step = evaluation.step
            deviation = abs(step / lam - 0.5) if norm and lam and inside_lam == np.inf else np.inf
            if deviation < ASYMPTOTE_TOLERANCE and previous_deviation < NEAR_ASYMPTOTE_TOLERANCE:
                return np.inf
            previous_deviation = deviation
            margin = max(APPROACH_MARGIN * abs(step), MIN_MARGIN * lam)
            is_final = abs(step) <= MAX_FINAL_STEP * lam
            trial_lam = lam + step + direction * (-MIN_RELATIVE_STEP * lam if is_final else margin)
            if deviation < NEAR_ASYMPTOTE_TOLERANCE:
                trial_lam = MAX_LAM_RATIO * lam
            fraction = OVERSHOOT_FRACTION
            if not min(inside_lam, lam) < trial_lam < max(inside_lam, lam):
                if is_final:
                    return inside_lam
                trial_lam = min((inside_lam + lam) / 2, MAX_LAM_RATIO * (lam or inside_lam))
                fraction = 0.5
            while not (evaluation := self._measure_distance(norm, trial_lam)).is_outside:
                inside_lam = trial_lam
                if is_final or abs(inside_lam - lam) <= MIN_RELATIVE_STEP * (lam or initial_lam):
                    return inside_lam
                trial_lam = inside_lam + fraction * (lam - inside_lam)
                fraction = 0.5
            lam = trial_lam
        raise SolveError("The search for the minimum multiplier did not converge. Rescale the columns.")

    def _measure_distance(self, norm: float, lam: float) -> _Distance:
        optimum = self.solve_at(lam)
        excess = optimum.compute_norm(self.term_index) - norm
        if abs(excess) <= optimum.compute_norm_tolerance(self.term_index, norm):
            return _Distance(is_outside=False, step=0.0)
        rate = optimum.compute_decrease_rate(self.term_index)
        return _Distance(is_outside=True, step=excess / rate if rate else np.nan)

    def constrain_term(self, optimum: SumOptimum) -> SumOptimum:
        """Return `optimum` as a minimizer of the form in which the term has its radius."""
        return replace(optimum, hyperparameters=self.hyperparameters)
