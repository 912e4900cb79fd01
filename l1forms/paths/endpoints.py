"""The first and the last minimizer of a path, for any route. lam_max and radius_max may be infinite."""

import math

from l1forms.errors import InputError, SolveError
from l1forms.optimality.optimum import NoMinimizerError, Optimum, Route
from l1forms.problem.problem import Hyperparameters

OPEN_END_LAM_RATIO = 1e-4  # the last lam over lam_max, where radius_max is infinite
UNBOUNDED_LAM_RATIO = 1e-6  # the last lam over the first, where lam_max is infinite too
LAM_SEARCH_FACTOR = 10
MAX_SEARCH_STEPS = 30
MAX_DIVERGING_STEPS = 2  # in which the penalty is negative, and decreases with no sign of a limit
NEGLIGIBLE_LOSS_FRACTION = 1e-2  # of the increase in the loss so far, below which a step ends the search
NEGLIGIBLE_NORM_FRACTION = 1e-3  # the same, of the decrease in the penalty
UNATTAINED_NORM_FRACTION = 5e-2  # the same, if the penalty nears its infimum only as the variables diverge


class EndpointSolver:
    """Solves for the two ends of one term's path, with the other terms at `hyperparameters`."""

    def __init__(self, route: Route, hyperparameters: Hyperparameters, term_index: int) -> None:
        self.route = route
        self.hyperparameters = hyperparameters
        self.term_index = term_index

    def solve_at_lam(self, lam: float, warm_start: Optimum | None = None) -> Optimum:
        hyperparameters = self.hyperparameters.replace_term(self.term_index, lam=lam)
        return self.route.solve_problem(hyperparameters, "auto", warm_start)

    def solve_first(self, lam_max: float, unpenalized: Optimum | None) -> tuple[float, Optimum]:
        """Return the first lam of the path, and its minimizer. `unpenalized` is one at lam = 0, if any."""
        if lam_max == math.inf:
            self._validate_radius_max()
            optimum = self._solve_at_large_lam(unpenalized)
            return optimum.get_lam(self.term_index), optimum
        if lam_max == 0 and unpenalized is not None:
            return 0.0, unpenalized
        return lam_max, self.solve_at_lam(2 * lam_max)  # at lam_max itself, other minimizers may exist

    def _validate_radius_max(self) -> None:
        route = self.route
        if route.has_minimum(self.term_index):
            return
        if route.compute_radius_max(self.hyperparameters, self.term_index) == -math.inf:
            raise NoMinimizerError(
                "radius_max is -inf: the penalty is unbounded below on the minimizers of the loss, so no "
                "positive lam has a minimizer. Add constraints that bound the variables."
            )

    def solve_unpenalized(self, max_radius: float) -> Optimum:
        """Return the limit of the path: the minimizer at lam = 0 whose norm is `max_radius`."""
        optimum = self.solve_at_lam(0.0)
        if max_radius == -math.inf or math.isclose(optimum.compute_norm(self.term_index), max_radius):
            return optimum
        return self.route.solve_problem(self.hyperparameters.replace_term(self.term_index, radius=max_radius))

    def solve_open_end(self, lam_max: float, first_lam: float) -> Optimum:
        """Return the minimizer at a small positive lam, for a loss that does not attain its infimum."""
        ratio = OPEN_END_LAM_RATIO if lam_max < math.inf else UNBOUNDED_LAM_RATIO
        return self._solve_from(ratio * first_lam, math.sqrt(LAM_SEARCH_FACTOR))

    def _solve_from(self, lam: float, factor: float) -> Optimum:
        """Solve at `lam`, and multiply it by `factor` while the objective has no certified minimizer."""
        errors = []
        for step in range(MAX_SEARCH_STEPS // 3):
            try:
                return self.solve_at_lam(lam * factor**step)
            except (InputError, SolveError) as error:
                errors.append(error)
        raise errors[0]

    def _solve_at_large_lam(self, unpenalized: Optimum | None) -> Optimum:
        """Multiply lam by `LAM_SEARCH_FACTOR` until the loss or the penalty has nearly reached its limit.

        The test uses differences, so it holds in any units, and if the minimum of the penalty is
        not 0. If the penalty has no minimum, the search ends after `MAX_DIVERGING_STEPS`.
        """
        term_index = self.term_index
        lam = 1.0
        if unpenalized is not None and unpenalized.compute_norm(term_index):
            lam = abs(unpenalized.compute_loss() / unpenalized.compute_norm(term_index)) or 1.0
            lam = max(lam, math.ulp(1.0))  # the loss of an interpolating fit is a rounding error
        has_minimum = self.route.has_minimum(term_index)  # if not, a large lam can have no minimizer
        optimum = self._solve_from(lam, LAM_SEARCH_FACTOR**3 if has_minimum else 1 / LAM_SEARCH_FACTOR)
        initial = unpenalized or optimum
        norm_fraction = NEGLIGIBLE_NORM_FRACTION if has_minimum else UNATTAINED_NORM_FRACTION
        diverging_step_count = 0
        previous_decrease = math.inf
        for _ in range(MAX_SEARCH_STEPS):
            previous = optimum
            try:
                optimum = self.solve_at_lam(LAM_SEARCH_FACTOR * previous.get_lam(term_index), previous)
            except (
                NoMinimizerError,
                SolveError,
            ):  # or the minimizer is within the solver's accuracy of its limit
                return previous
            loss = optimum.compute_loss()
            norm = optimum.compute_norm(term_index)
            decrease = previous.compute_norm(term_index) - norm
            total_decrease = initial.compute_norm(term_index) - norm
            has_started = total_decrease > NEGLIGIBLE_LOSS_FRACTION * abs(norm)
            max_increase = NEGLIGIBLE_LOSS_FRACTION * (loss - initial.compute_loss())
            has_loss_converged = loss - previous.compute_loss() <= max_increase
            if has_started and (has_loss_converged or decrease <= norm_fraction * total_decrease):
                break
            diverging_step_count += has_started and norm < 0 and decrease > previous_decrease / 2
            previous_decrease = decrease
            if diverging_step_count == MAX_DIVERGING_STEPS:
                break
        return optimum
