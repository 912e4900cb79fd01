import json
import pickle
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import Bounds

import l1forms as lf
from l1forms.analysis.verification import verifier
from l1forms.modeling import fit
from l1forms.optimality import pipeline
from l1forms.problem import cvxpy_form
from l1forms.problem.losses import LossScale
from l1forms.solvers import cvxpy_solver

rng = np.random.default_rng(0)
X = rng.normal(size=(20, 5)) + 1
y = X @ [2, 2, 0, -1, 0] + rng.normal(size=20) + 5
MODELS = {
    "no term": lambda: lf.ols(X, y),
    "lasso": lambda: lf.lasso(X, y, standardize=True, sample_weight=np.arange(20) % 3, offset=X[:, 0]),
    "ridge": lambda: lf.ridge(X, y),
    "groups": lambda: lf.group_lasso(X, y, [0, 0, 1, 1, 2], loss="rss/n"),
    "two terms": lambda: lf.fused_lasso(X, y),
    "constraints": lambda: lf.lasso(X, y, constraints=Bounds(0.1, np.inf)),
    "equal columns": lambda: lf.lasso(sp.csr_array(X[:, [0, 0, 1, 3]]), y),
    "wide": lambda: lf.lasso(X[:4], y[:4], intercept=False),
    "signal": lambda: lf.generalized_lasso(None, y + 1e6, lf.trend(degree=1)),
    "repeated positions": lambda: lf.generalized_lasso(None, y, lf.chain(positions=np.arange(20) % 7)),
    "extreme units": lambda: lf.lasso(1e-7 * X, 1e7 * y),
    "large offsets": lambda: lf.lasso(X + 1e8, y + 1e8),
    "constant y": lambda: lf.lasso(X, np.ones(20)),
    "constant y, squared": lambda: lf.ridge(X, np.ones(20)),
}


def get_failed_checks(report):
    assert not report.ok
    assert "NOT verified" in repr(report)
    return {row["check"] for row in report.checks if not row["holds"]}


@pytest.mark.parametrize("name", MODELS)
def test_correct_model_passes(name):
    report = lf.verify(MODELS[name]())
    assert report.failures == ()
    assert {"forms", "raw coef"} <= set(report.checks["check"])
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"]


def test_two_point_example_has_known_multipliers():
    report = pickle.loads(pickle.dumps(lf.verify(lf.lasso(None, [4, 2], loss="rss"))))
    rows = {row["at"]: (row["radius"], row["lam"], row["nonzero"]) for row in report.table if row["at"]}
    expected = {"least": (0, 8, 0), "knot": (2, 4, 1), "radius_max": (6, 0, 2), "slack": (9, 0, 2)}
    assert rows == {label: pytest.approx(row) for label, row in expected.items()}
    assert report.table["slope"] == pytest.approx(report.table["lam"], abs=1e-3)
    assert report.table["dual_value"][1:] == pytest.approx(report.table["lam"][1:], abs=1e-4)
    assert set("1234567") <= set(report.checks["check"])
    assert "<table>" in report._repr_html_()
    assert "any value >= lam is valid" in repr(report)


def test_explicit_radii_term_and_solver():
    report = lf.verify(lf.fused_lasso(X, y), radii=[2, 1], term=1, lam=[0.1, None], solver="native")
    assert report.ok
    assert (report.table["radius"], report.table["dual_value"]) == ((1, 2), (None, None))


def test_large_model_reports_cvxpy_coverage(monkeypatch):
    monkeypatch.setattr(verifier, "MAX_ALL_RADII_ENTRIES", 0)
    report = lf.verify(lf.lasso(X, y))
    assert report.ok
    assert "at one radius" in report.notes[0]
    wide = lf.verify(lf.lasso(X[:4], y[:4]))
    assert wide.ok
    assert wide.table["at"][-2:] == ("radius_max", "slack")


def test_solve_error_is_recorded_and_other_radii_run(monkeypatch):
    original = lf.Model.solve

    def solve_or_raise(model, **parameters):
        if parameters["radius"] == (1,):
            raise lf.SolveError("No answer.")
        return original(model, **parameters)

    monkeypatch.setattr(lf.Model, "solve", solve_or_raise)
    report = lf.verify(lf.lasso(X, y), radii=[1, 2])
    assert (get_failed_checks(report), report.table["radius"]) == ({"solved"}, (2,))


def test_fails_on_a_doubled_multiplier(monkeypatch):
    original = fit.TermFit.lam.fget
    monkeypatch.setattr(fit.TermFit, "lam", property(lambda term: original(term) * (1 + term.bounded)))
    assert get_failed_checks(lf.verify(lf.lasso(X, y))) >= {"1", "3", "6", "path"}


def test_fails_on_a_multiplier_off_by_a_thousandth(monkeypatch):
    original = fit.TermFit.lam.fget
    monkeypatch.setattr(fit.TermFit, "lam", property(lambda term: original(term) * (1 + 1e-3 * term.bounded)))
    assert get_failed_checks(lf.verify(lf.ridge(X, y))) >= {"1", "3"}


def test_the_unrefined_fit_exposes_a_wrong_refinement(monkeypatch):
    original = pipeline.refine_and_certify

    def refine_at_wrong_lam(problem, hyperparameters, *arguments):
        return original(
            problem,
            hyperparameters._replace(lam=tuple(lam and 1.01 * lam for lam in hyperparameters.lam)),
            *arguments,
        )

    monkeypatch.setattr(pipeline, "refine_and_certify", refine_at_wrong_lam)
    assert "raw coef" in get_failed_checks(lf.verify(lf.lasso(X, y), radii=[1]))


def test_fails_on_a_doubled_raw_dual(monkeypatch):
    original = cvxpy_solver.iter_cvxpy_candidates

    def iter_doubled_duals(*arguments):
        for candidate in original(*arguments):
            yield candidate._replace(dual_values=[value and 2 * value for value in candidate.dual_values])

    monkeypatch.setattr(cvxpy_solver, "iter_cvxpy_candidates", iter_doubled_duals)
    assert get_failed_checks(lf.verify(lf.lasso(X, y))) == {"raw dual"}


def test_fails_on_a_penalized_intercept_in_the_fit(monkeypatch):
    original = fit.Fit.intercept.func
    monkeypatch.setattr(fit.Fit, "intercept", property(lambda f: original(f) - min(f.lam, original(f))))
    assert "intercept" in get_failed_checks(lf.verify(lf.lasso(X, y)))


def test_fails_on_a_penalized_intercept_in_the_form(monkeypatch):
    original = cvxpy_form.build_form

    def build_penalized_form(problem, hyperparameters, *arguments, **options):
        form = original(problem, hyperparameters, *arguments, **options)
        if form.intercept is not None and hyperparameters.lam[0]:
            objective = form.problem.objective.expr + hyperparameters.lam[0] * cp.abs(form.intercept)
            form = replace(form, problem=cp.Problem(cp.Minimize(objective)))
        return form

    monkeypatch.setattr(cvxpy_form, "build_form", build_penalized_form)
    assert get_failed_checks(lf.verify(lf.lasso(X, y))) == {"forms"}


def test_fails_on_a_wrong_loss_scale_even_if_both_forms_share_it(monkeypatch):
    original = LossScale.compute_factor
    monkeypatch.setattr(LossScale, "compute_factor", lambda scale, n: original(LossScale.MEAN, n))
    assert get_failed_checks(lf.verify(lf.lasso(X, y))) >= {"forms", "3"}


@pytest.mark.parametrize(("method", "factor", "check"), [("lam_max", 1.5, "6"), ("radius_max", 0.5, "5")])
def test_fails_on_wrong_lam_max_or_radius_max(monkeypatch, method, factor, check):
    original = getattr(lf.Model, method)
    monkeypatch.setattr(lf.Model, method, lambda *arguments: factor * original(*arguments))
    assert check in get_failed_checks(lf.verify(lf.lasso(X, y)))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (X, {}, "Give a Model"),
        (lf.lasso(X, y), {"radii": [-1]}, "radii.* -1"),
        (lf.lasso(X, y), {"radii": []}, "empty"),
        (lf.lasso(X, y), {"solver": "magic"}, "Choose one"),
        (lf.fused_lasso(X, y), {"radii": [1]}, "term=0 to 1"),
    ],
)
def test_rejects_invalid_input(model, options, message):
    with pytest.raises(lf.InputError, match=message):
        lf.verify(model, **options)


def test_default_penalty_of_a_squared_term():
    report = lf.verify(lf.Model(X, y, [lf.L1(), lf.SquaredL2()]))
    assert report.failures == ()
    assert set(report.table["term"]) == {0, 1}


def test_non_unique_multipliers_of_duplicate_terms():
    report = lf.verify(lf.Model(X, y, [lf.L1(), lf.L1()]))
    assert report.failures == ()
    assert report.table["at"][-2:] == ("all bounded", "all bounded")


def test_very_large_model_uses_no_cvxpy(monkeypatch):
    monkeypatch.setattr(verifier, "MAX_ALL_RADII_ENTRIES", 0)
    monkeypatch.setattr(verifier, "MAX_ONE_RADIUS_ENTRIES", 0)
    report = lf.verify(lf.lasso(X, y), radii=[1])
    assert report.ok
    assert "at no radius" in report.notes[0]
    assert "forms" not in report.checks["check"]


def test_path_failure_skips_only_the_knots(monkeypatch):
    def raise_solve_error(*arguments, **options):
        raise lf.SolveError("No path.")

    monkeypatch.setattr(lf.Model, "path", raise_solve_error)
    report = lf.verify(lf.lasso(X, y))
    assert report.ok
    assert "knot" not in report.table["at"]
    assert any("No path." in note for note in report.notes)


def test_a_failure_of_clarabel_fails_only_if_it_was_chosen(monkeypatch):
    solve = lf.Model.solve

    def solve_without_clarabel(model, *, solver="auto", **parameters):
        if solver == "clarabel":
            raise lf.SolveError("No solution could be certified.")
        return solve(model, solver=solver, **parameters)

    monkeypatch.setattr(lf.Model, "solve", solve_without_clarabel)
    model = lf.group_lasso(X, y, [0, 0, 1, 1, 2])
    report = lf.verify(model)
    assert report.ok
    assert any("CVXPY found no certified fit" in note for note in report.notes)
    assert not lf.verify(model, solver="clarabel").ok
