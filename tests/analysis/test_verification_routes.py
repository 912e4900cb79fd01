"""`verify` on each route: correct models pass, and planted faults fail."""

import json

import numpy as np
import pytest

import l1forms as lf
from l1forms.modeling.fit import Fit, TermFit
from l1forms.optimality.sums.optimum import SumOptimum
from tests.route_models import MODELS

ROUTES = ["sum", "poisson", "quantile", "cone", "matrix"]


def get_failed_checks(name):
    model = MODELS[name]()
    report = lf.verify(model, radii=[0.4 * model.radius_max()])
    return {row["check"] for row in report.checks if not row["holds"]}


@pytest.mark.parametrize("name", MODELS)
def test_correct_model_passes(name):
    report = lf.verify(MODELS[name]())
    assert report.failures == ()
    assert {"forms", "kkt", "1", "2", "3", "4", "5", "raw coef"} <= set(report.checks["check"])
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["ok"]
    assert ("slack" in report.table["at"]) == (name != "separated")
    assert ("has steps" in repr(report)) == (name == "quantile")


def test_report_shows_the_steps_of_the_quantile_loss():
    """The loss is (|1 - b1| + |3 - b2|) / 4, so lam is 1/4 at every radius from 0 to 4."""
    report = lf.verify(lf.lasso(None, [1, 3], loss=lf.Quantile(0.5)), radii=[2, 4])
    assert report.ok
    assert report.table["radius_interval"][0] == pytest.approx((0, 4))
    assert report.table["lam_interval"][1] == pytest.approx((0, 0.25))
    assert "0 to 4" in repr(report)


@pytest.mark.parametrize("name", ROUTES)
def test_fails_on_a_multiplier_off_by_five_percent(monkeypatch, name):
    get_lam = TermFit.lam.fget
    monkeypatch.setattr(TermFit, "lam", property(lambda term: get_lam(term) * (1 + 0.05 * term.bounded)))
    assert get_failed_checks(name) >= {"1", "3"}


@pytest.mark.parametrize("name", ROUTES)
def test_fails_if_both_forms_share_a_wrong_lam_scale(monkeypatch, name):
    """The route minimizes loss + 1.2 lam P and reports consistent multipliers, so the round trip holds."""
    get_lam = TermFit.lam.fget
    solve = lf.Model.solve

    def solve_at_larger_lam(model, *, lam, **options):
        fit = solve(model, lam=[lam[0] and 1.2 * lam[0]], **options)
        return Fit(fit.canonical, fit.optimum, fit.user_parameters._replace(lam=tuple(lam)))

    monkeypatch.setattr(lf.Model, "solve", solve_at_larger_lam)
    monkeypatch.setattr(TermFit, "lam", property(lambda term: get_lam(term) / (1 + 0.2 * term.bounded)))
    assert get_failed_checks(name) >= {"raw coef", "3"}


@pytest.mark.parametrize("name", ROUTES[:-1])
def test_fails_on_a_shrunk_intercept(monkeypatch, name):
    compute_intercept = Fit.intercept.func
    monkeypatch.setattr(Fit, "intercept", property(lambda fit: 0.95 * compute_intercept(fit)))
    assert "intercept" in get_failed_checks(name)


@pytest.mark.parametrize("name", ROUTES)
def test_fails_on_wrong_coefficients(monkeypatch, name):
    compute_coef = Fit.coef.func
    monkeypatch.setattr(Fit, "coef", property(lambda fit: 1.001 * compute_coef(fit)))
    assert "kkt" in get_failed_checks(name)


@pytest.mark.parametrize("name", ROUTES)
def test_fails_on_a_wrong_loss(monkeypatch, name):
    compute_loss = Fit.loss.func
    monkeypatch.setattr(Fit, "loss", property(lambda fit: 1.001 * compute_loss(fit)))
    assert get_failed_checks(name) == {"forms"}


@pytest.mark.parametrize("factors", [(1, 1), (0.5, 1.5)], ids=["narrow", "wide"])
def test_fails_on_a_wrong_radius_interval(monkeypatch, factors):
    interval = property(lambda term: (factors[0] * term.norm, factors[1] * term.norm))
    monkeypatch.setattr(TermFit, "radius_interval", interval)
    assert get_failed_checks("quantile") == {"radius interval"}


def test_printed_report_leads_with_the_verdict_and_names_the_checks():
    report = lf.verify(lf.lasso(None, [4, 2], loss="rss"))
    lines = repr(report).splitlines()
    assert lines[0].startswith("Verified")
    assert "(any value >= lam is valid)*" in next(line for line in lines if line.startswith("minimum"))
    assert any(line.startswith("shadow price (3)") for line in lines)
    assert "3" in [row["check"] for row in report.to_dict()["checks"]]


def build_collinear_elastic_net(gap, response_mean, seed=0):
    """Return a model whose first two columns differ by `gap`, so that their large coefficients cancel."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((30, 4))
    X[:, 1] = X[:, 0] + gap * X[:, 1]
    y = X[:, 2] + rng.standard_normal(30) + response_mean
    return lf.Model(X, y, lf.L1() + lf.SquaredL2(), intercept=False)


def test_cancellation_in_the_fitted_values_is_no_failure():
    assert lf.verify(build_collinear_elastic_net(1e-5, 1e6)).failures == ()


def test_a_wrong_multiplier_fails_despite_cancellation(monkeypatch):
    get_lam = SumOptimum.get_lam
    monkeypatch.setattr(SumOptimum, "get_lam", lambda optimum, index: 1.05 * get_lam(optimum, index))
    failures = lf.verify(build_collinear_elastic_net(1e-5, 1e6)).failures
    assert any("the fitted values of the two forms differ" in failure for failure in failures)
