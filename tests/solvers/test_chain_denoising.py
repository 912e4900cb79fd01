"""The two methods for a chain, and the search for a long chain's multiplier."""

import numpy as np
import pytest

import l1forms as lf
from l1forms.solvers.total_variation import chain, solver


def assert_optimal(y, weights, capacities, coef):
    flows = np.cumsum(weights * (coef - y))
    jumps = np.diff(coef)
    assert abs(flows[-1]) < 1e-10
    assert (abs(flows[:-1]) <= capacities + 1e-10).all()
    np.testing.assert_allclose(flows[:-1] * jumps, capacities * abs(jumps), atol=1e-10)


@pytest.mark.parametrize("has_ties", [False, True])
def test_scan_and_dynamic_program_find_the_minimizer(has_ties):
    rng = np.random.default_rng(0)
    for length in [1, 2, 3, *rng.integers(4, 60, 200)]:
        y = rng.integers(-3, 4, length) / 10 if has_ties else rng.normal(size=length)
        weights = rng.integers(1, 3, length) * 1.0
        capacities = rng.integers(0, 4, max(length - 1, 1)) * rng.choice([0.05, 0.5, 50])
        scanned, programmed = np.empty((2, length))
        assert chain._scan_segments(y, weights, capacities, scanned, length)
        chain._run_dynamic_program(y, weights, capacities, programmed)
        assert_optimal(y, weights, capacities[: length - 1], scanned)
        np.testing.assert_allclose(scanned, programmed, atol=1e-12)


def test_smooth_signal_exceeds_the_budget_of_the_scan():
    y = np.linspace(0, 1, 5000)
    capacities = np.array([20.0])
    assert not chain._scan_segments(y, np.ones(1), capacities, np.empty(len(y)), chain.MAX_READS_PER_NODE)
    assert_optimal(y, 1.0, capacities, chain.denoise_signal(y, None, capacities))


@pytest.mark.parametrize("lam", [0.01, 3.0, 300.0])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_long_chain_returns_the_multiplier_of_its_radius(lam, is_weighted):
    rng = np.random.default_rng(1)
    length = solver.MIN_BLOCKED_LENGTH + 7
    y = np.sign(np.sin(np.arange(length) / 900)) + rng.normal(size=length) / 3
    sample_weight = rng.uniform(0.5, 2, length) if is_weighted else None
    term = lf.L1(lf.chain(), weights=rng.uniform(0.5, 2, length - 1) if is_weighted else None)
    model = lf.Model(None, y, term, loss="rss/2", sample_weight=sample_weight)
    fit = model.solve(radius=model.solve(lam=lam).norm)
    assert fit.solver == "direct"
    assert fit.lam == pytest.approx(lam, rel=1e-9)
