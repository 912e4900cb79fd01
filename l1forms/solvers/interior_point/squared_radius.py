"""A radius on a squared term, beside inequalities or L1 terms: a search over penalized interior-point solves.

With P(lam) the squared norm at the penalized solution, log P decreases in log lam with a slope from -2 to 0.
The secant method solves log P = log radius to a few digits, which identifies nearly every active row. The
active-set refinement then finds the exact multiplier.
"""

import numpy as np

from l1forms.problem.problem import Candidate, Hyperparameters, Problem
from l1forms.solvers.interior_point import solver
from l1forms.solvers.multiplier_search import NormEvaluation, bisect_geometrically, find_multiplier
from l1forms.solvers.normal_equations import compute_balanced_lam
from l1forms.utils.arrays import EPS

MAX_SECANT_STEPS = 20
LAM_TOLERANCE = 1e-3  # of log lam
MAX_LOG_STEP = np.log(1e4)
SLOPE_RANGE = (-2.0, -1e-6)
INITIAL_SLOPE = -1.0


def solve(
    problem: Problem, hyperparameters: Hyperparameters, warm_start: Candidate | None = None
) -> Candidate:
    term_index = hyperparameters.lam.index(None)
    D = problem.penalties[term_index].operator
    radius = hyperparameters.radius[term_index] or 0.0
    points: list[tuple[float, float]] = []  # log lam and log(P / radius)

    def evaluate_norm(lam: float) -> NormEvaluation[Candidate]:
        candidate = solver.solve(problem, hyperparameters.replace_term(term_index, lam=lam))
        rows = D.matvec(candidate.coef)
        norm = float(rows @ rows)
        log_excess = np.log(max(norm / radius, EPS))
        slope = INITIAL_SLOPE
        if points:
            slope = np.clip((log_excess - points[-1][1]) / (np.log(lam) - points[-1][0]), *SLOPE_RANGE)
        points.append((np.log(lam), log_excess))
        log_step = np.clip(-log_excess / slope, -MAX_LOG_STEP, MAX_LOG_STEP)
        is_slack = norm <= radius and lam <= negligible_lam
        next_lam = 0.0 if is_slack else lam * np.exp(log_step)
        return NormEvaluation(candidate, norm - radius, next_lam, is_slack or abs(log_step) <= LAM_TOLERANCE)

    initial_lam = compute_balanced_lam(problem, term_index)
    negligible_lam = np.sqrt(EPS) * initial_lam
    if warm_start is not None and 0 < warm_start.lam[term_index] < np.inf:
        initial_lam = warm_start.lam[term_index]
    _, evaluation = find_multiplier(
        evaluate_norm, initial_lam, safeguard=bisect_geometrically, max_steps=MAX_SECANT_STEPS
    )
    return evaluation.result
