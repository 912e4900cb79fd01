"""The first seeds of both families of benchmarks/sweep.py, and injected faults that its checks detect."""

import time
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import count

import numpy as np
import pytest

import l1forms as lf
from benchmarks.fuzz import convex, realistic, small
from benchmarks.fuzz.checks import CHECKS, get_oracle, solve_and_check
from benchmarks.fuzz.generators import CHECK_SCHEDULE, KIND_PROBABILITIES, draw_kind, draw_model
from benchmarks.fuzz.outcomes import Outcome, Status, WrongAnswerError
from benchmarks.fuzz.problems import Problem
from benchmarks.fuzz.runner import compute_exit_status, iter_outcomes

REGRESSION_SEEDS = {
    "a null direction of the rows of positive weight": [1302, 1488],
    "ties that solvers break differently": [2065, 2194],
    "a squared bound whose gradient vanishes": [2774],
    "dependent rows that leave the active set together": [3178, 5296],
    "overlapping groups at radius 0": [1508, 1815, 2378, 2979],
}


@pytest.mark.parametrize(
    "seed", [*range(60), *(seed for seeds in REGRESSION_SEEDS.values() for seed in seeds)]
)
def test_small_model_agrees_with_plain_cvxpy(seed):
    assert small.judge_model(seed) == Outcome(Status.RIGHT)


@pytest.mark.parametrize("seed", [*range(40), 2317, 2319, 3056])
def test_realistic_model_passes_its_checks(seed):
    realistic.run_checks(seed)


class Override:
    """A proxy of `target` with some attributes replaced."""

    def __init__(self, target, **attributes):
        self.__dict__.update(attributes, target=target)

    def __getattr__(self, name):
        return getattr(self.target, name)


@cache
def solve_simple_problem(kind):
    """Return the first small, unweighted problem of `kind` with a nonzero penalty, its model and its fit."""
    for seed in count():
        if draw_kind(seed) != kind:
            continue
        problem = draw_model(seed)
        suffix = " standardize" if problem.standardize else ""
        is_simple = problem.describe_model() == problem.describe_sizes() + suffix
        is_scaled = problem.standardize or kind not in ("lasso", "ridge", "group")
        if is_simple and is_scaled and len(problem.y) < 2_000 and getattr(problem, "degree", 0) < 3:
            model = problem.build_model()
            fit = solve_and_check(problem, model, lam=problem.lam)
            if fit.norm > 0 and (problem.penalty == "squared" or fit.terms[0].zero.any()):
                return problem, model, fit


@pytest.mark.parametrize("kind", KIND_PROBABILITIES)
@pytest.mark.parametrize("attribute", ["lam", "norm", "fitted"])
def test_oracle_rejects_perturbed_attribute(kind, attribute):
    problem, _, fit = solve_simple_problem(kind)
    with pytest.raises(WrongAnswerError):
        get_oracle(problem).check_optimality(
            problem, Override(fit, **{attribute: getattr(fit, attribute) * 1.001})
        )


@pytest.mark.parametrize("kind", ["lasso", "group", "fused", "trend", "image"])
def test_oracle_rejects_missing_support(kind):
    """Just below lam_max, the fit with no support violates only the bound on the duals."""
    problem, model, _ = solve_simple_problem(kind)
    lam_max = model.lam_max()
    fit = solve_and_check(problem, model, lam=2 * lam_max)
    with pytest.raises(WrongAnswerError, match=r"dual of a zero row|KKT residual"):
        get_oracle(problem).check_optimality(problem, Override(fit, lam=0.9999 * lam_max))


def test_trend_oracle_rejects_spurious_knots():
    problem, model, fit = solve_simple_problem("trend")
    with pytest.raises(WrongAnswerError, match="opposite sign"):
        get_oracle(problem).check_optimality(problem, Override(fit, lam=2 * model.lam_max()))


@pytest.mark.parametrize("kind", KIND_PROBABILITIES)
def test_df_check_rejects_perturbed_df(kind):
    problem, model, fit = solve_simple_problem(kind)
    df = get_oracle(problem).compute_df(problem, fit)
    assert fit.df == pytest.approx(df, rel=1e-6)
    with pytest.raises(WrongAnswerError, match="df"):
        CHECKS["df"](problem, model, Override(fit, df=df + 1e-4 * max(1, df)), None)


def run_lasso_check(check_name, **model_attributes):
    problem, model, fit = solve_simple_problem("lasso")
    CHECKS[check_name](problem, Override(model, **model_attributes), fit, np.random.default_rng(0))


@pytest.mark.parametrize("check_name", ["shift", "units", "permutation", "zero_row_weight", "cross_validate"])
def test_check_rejects_different_fit_of_derived_model(check_name, monkeypatch):
    problem, model, fit = solve_simple_problem("lasso")
    CHECKS[check_name](problem, model, fit, np.random.default_rng(1))
    build_model = Problem.build_model
    monkeypatch.setattr(Problem, "build_model", lambda self: build_model(replace(self, y=1.001 * self.y)))
    with pytest.raises(WrongAnswerError):
        CHECKS[check_name](problem, model, fit, np.random.default_rng(1))


@pytest.mark.parametrize("method", ["lam_max", "radius_max"])
@pytest.mark.parametrize("factor", [0.9999, 1.0001])
def test_check_rejects_perturbed_threshold(method, factor):
    run_lasso_check(method)
    value = getattr(solve_simple_problem("lasso")[1], method)()
    with pytest.raises(WrongAnswerError, match=method):
        run_lasso_check(method, **{method: lambda: factor * value})


def test_round_trip_rejects_perturbed_multiplier():
    run_lasso_check("round_trip")
    fit = solve_simple_problem("lasso")[2]
    with pytest.raises(WrongAnswerError, match="KKT"):
        run_lasso_check("round_trip", solve=lambda radius: Override(fit, lam=1.001 * fit.lam))


def test_path_check_rejects_perturbed_radius():
    run_lasso_check("path")
    problem, model, _ = solve_simple_problem("lasso")
    path = model.path(problem.lam)
    with pytest.raises(WrongAnswerError, match="norm"):
        run_lasso_check("path", path=lambda lam_min: Override(path, radius=1.001 * path.radius))


def test_cross_validate_check_rejects_perturbed_fold_errors(monkeypatch):
    problem, model, fit = solve_simple_problem("lasso")
    result = lf.cross_validate(model, cv=3, grid=[4 * fit.lam, fit.lam])
    perturbed = Override(result, fold_errors=1.001 * result.fold_errors)
    monkeypatch.setattr(lf, "cross_validate", lambda *arguments, **options: perturbed)
    with pytest.raises(WrongAnswerError, match="fold's"):
        CHECKS["cross_validate"](problem, model, fit, np.random.default_rng(0))


def test_verify_check_rejects_failed_report(monkeypatch):
    monkeypatch.setattr(lf, "verify", lambda model, radii: Override(None, ok=False))
    with pytest.raises(WrongAnswerError, match="verify"):
        run_lasso_check("verify")


def test_every_check_is_scheduled():
    assert CHECKS.keys() == CHECK_SCHEDULE.keys()


def test_runner_replaces_worker_after_timeout():
    outcomes = dict(iter_outcomes(time.sleep, [600, 601], job_count=1, timeout=0.2))
    assert [outcome.status for outcome in outcomes.values()] == [Status.TIMEOUT, Status.TIMEOUT]


@pytest.mark.parametrize(
    ("status", "failure_count", "expected"),
    [
        (Status.WRONG, 1, 1),
        (Status.EXCEPTION, 1, 1),
        (Status.TIMEOUT, 1, 1),
        (Status.SOLVE_ERROR, 1, 0),
        (Status.SOLVE_ERROR, 2, 1),
        (Status.UNCHECKED, 2, 1),
    ],
)
def test_exit_status_of_2000_models(status, failure_count, expected):
    assert (
        compute_exit_status(Counter({Status.RIGHT: 2_000 - failure_count, status: failure_count})) == expected
    )


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("seed", [439, 708])
def test_convex_models_in_widely_spread_units(seed):
    convex.run_checks(seed)
