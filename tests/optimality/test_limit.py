"""lam_max of a curved term under constraints that exclude b = 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import Bounds, LinearConstraint

import l1forms as lf

UNIT_SUM = LinearConstraint(np.ones(6), 1, 1)
SIMPLEX = [Bounds(0, np.inf), UNIT_SUM]
GROUPS = lf.GroupL2([0, 0, 0, 1, 1, 1])


def draw_data(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(30, 6))
    return X, rng.poisson(np.exp(X[:, 0] / 2))


@pytest.mark.parametrize("loss", ["rss/2n", "poisson"])
@pytest.mark.parametrize("constraints", [UNIT_SUM, SIMPLEX], ids=["sum", "simplex"])
@pytest.mark.parametrize(
    "term", [lf.SquaredL2(), GROUPS, lf.SquaredL2(lf.trend())], ids=["ridge", "groups", "trend"]
)
def test_lam_max_is_infinite_if_the_norm_keeps_decreasing(term, constraints, loss):
    model = lf.Model(*draw_data(0), term, constraints=constraints, loss=loss)
    assert model.solve(lam=1e4).norm < model.solve(lam=1e3).norm
    assert model.lam_max() == np.inf


@pytest.mark.parametrize("term", [lf.SquaredL2(), GROUPS], ids=["ridge", "groups"])
def test_lam_max_is_finite_if_the_fit_reaches_a_vertex(term):
    y = np.array([7.0, 1, 2, 3, 0, 1])
    model = lf.Model(None, y, term, constraints=Bounds(1, np.inf), loss="rss/2")
    # At b = 1 the largest gradient is 6, against 2 from ridge and 1 from a group of weight sqrt(3).
    assert model.lam_max() == pytest.approx(6 if term is GROUPS else 3)


@pytest.mark.parametrize("groups", [[[0, 1, 2], [3, 4, 5]], [[0, 1, 2, 3], [2, 3, 4, 5]]])
def test_lam_max_is_infinite_if_bounds_leave_a_nonzero_group_free_to_rotate(groups):
    model = lf.Model(*draw_data(0), lf.GroupL2(groups), constraints=Bounds(np.arange(6) / 6 - 0.2, 1))
    assert model.solve(lam=1e4).norm < model.solve(lam=1e3).norm
    assert model.lam_max() == np.inf


def test_squared_trend_within_a_box_has_the_minimum_radius_zero():
    model = lf.Model(*draw_data(1), lf.SquaredL2(lf.trend()), constraints=Bounds(-0.5, 1))
    assert model.lam_max() == np.inf
    assert lf.cross_validate(model).best.certificate.ok


def test_default_grid_and_path_cover_the_range_in_which_the_fit_changes():
    model = lf.Model(*draw_data(0), GROUPS, constraints=UNIT_SUM)
    path = model.path()
    assert_allclose(path.radius[0], 1, rtol=1e-4)
    assert path.lam[0] < 1e4
    result = lf.cross_validate(model)
    assert np.ptp(result.error) > 0.05 * result.error.min()
