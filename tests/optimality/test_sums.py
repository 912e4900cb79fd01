"""Sums of terms under one lam or one radius."""

import pickle
from dataclasses import replace

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import Bounds, LinearConstraint, brentq
from sklearn.linear_model import ElasticNet

import l1forms as lf
from l1forms.optimality.sums.search import MultiplierSearch

GROUPS = [[0, 1, 2], [3, 4], [5, 6, 7]]
ELASTIC_NET = 0.7 * lf.L1() + 0.15 * lf.SquaredL2()
SPARSE_GROUP = 0.4 * lf.L1() + 0.6 * lf.GroupL2(GROUPS)
TERMS = {
    "elastic net": ELASTIC_NET,
    "sparse group": SPARSE_GROUP,
    "smooth lasso": lf.L1() + 2 * lf.SquaredL2(lf.chain()),
    "fused ridge": lf.L1(lf.chain()) + lf.SquaredL2() / 4,
    "three kinds": sum([lf.L1(lf.chain()), lf.GroupL2(GROUPS), 0.1 * lf.SquaredL2()]),
    "two norms": lf.L1() + 3 * lf.L1(lf.chain()),
}


def make_data(row_count=30, column_count=8, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, column_count))
    return X, X[:, :3] @ [2.0, -1.0, 0.5] + rng.normal(size=row_count) + 3


@pytest.mark.parametrize("shape", [(30, 8), (20, 50)])
@pytest.mark.parametrize("l1_ratio", [0.1, 0.7, 1.0])
def test_elastic_net_agrees_with_scikit_learn(shape, l1_ratio):
    X, y = make_data(*shape)
    weights = np.linspace(0.5, 2, len(y))
    expected = ElasticNet(alpha=0.2, l1_ratio=l1_ratio, tol=1e-14, max_iter=10**5).fit(X, y, weights)
    model = lf.elastic_net(X, y, l1_ratio=l1_ratio, sample_weight=weights)
    radius = l1_ratio * np.abs(expected.coef_).sum() + (1 - l1_ratio) / 2 * expected.coef_ @ expected.coef_
    for fit in model.solve(lam=0.2), model.solve(radius=radius):
        assert_allclose(fit.coef, expected.coef_, atol=1e-10)
        assert_array_equal(fit.coef == 0, expected.coef_ == 0)
        assert (fit.lam, fit.intercept) == pytest.approx((0.2, expected.intercept_), rel=1e-9)


@pytest.mark.parametrize("row_count", [30, 6])
@pytest.mark.parametrize("name", TERMS)
def test_round_trip(name, row_count):
    model = lf.Model(*make_data(row_count), TERMS[name])
    radius_max = model.radius_max()
    for fraction in 1e-9, 0.3, 0.999:
        constrained = model.solve(radius=fraction * radius_max)
        assert constrained.norm == pytest.approx(fraction * radius_max, rel=1e-11, abs=0)
        assert constrained.lam_interval == pytest.approx((constrained.lam,) * 2)
        assert_allclose(model.solve(lam=constrained.lam).coef, constrained.coef, atol=1e-9)
    inactive = model.solve(radius=1.01 * radius_max)
    assert (inactive.lam, inactive.norm) == (0, pytest.approx(radius_max))


@pytest.mark.parametrize("name", ["elastic net", "sparse group", "smooth lasso", "two norms"])
def test_lam_max_is_the_multiplier_of_radius_zero(name):
    model = lf.Model(*make_data(), TERMS[name])
    lam_max = model.lam_max()
    fit = model.solve(radius=0)
    assert not fit.coef.any()
    assert fit.terms[0].zero.all()
    assert fit.lam_interval == pytest.approx((lam_max, np.inf), rel=1e-9)
    assert model.solve(lam=1.5 * lam_max).lam_interval == pytest.approx((lam_max, np.inf), rel=1e-9)
    assert model.solve(lam=lam_max * (1 - 1e-8)).coef.any()


def test_sparse_group_lam_max_solves_its_equation():
    X, y = make_data()
    correlations = np.abs(X.T @ (y - y.mean())) / len(y)

    def compute_excess(lam, group):
        thresholded = np.maximum(correlations[group] - 0.4 * lam, 0)
        return np.linalg.norm(thresholded) - 0.6 * lam * np.sqrt(len(group))

    expected = max(brentq(compute_excess, 0, 100, args=(group,), xtol=1e-15) for group in GROUPS)
    assert lf.Model(X, y, SPARSE_GROUP).lam_max() == pytest.approx(expected, rel=1e-12)


def test_lam_max_is_infinite_if_only_a_square_covers_a_direction():
    model = lf.Model(*make_data(), TERMS["fused ridge"])
    fit = model.solve(radius=0)
    assert model.lam_max() == fit.lam == np.inf
    assert not fit.coef.any()


def test_multiple_of_a_term_is_an_ordinary_term():
    X, y = make_data()
    assert_allclose(2 * lf.Model(X, y, np.float64(2) * lf.L1()).path().lam, lf.lasso(X, y).path().lam)
    ridge = lf.ridge(X, y, loss="rss/2n").solve(lam=0.5)
    assert_allclose(lf.elastic_net(X, y, l1_ratio=0).solve(lam=1).coef, ridge.coef)


@pytest.mark.parametrize("terms", [[ELASTIC_NET, SPARSE_GROUP], [lf.L1(lf.chain()), ELASTIC_NET]])
def test_several_radii(terms):
    model = lf.Model(*make_data(), terms)
    penalized = model.solve(lam=[0.1, 0.2])
    radii = [term.norm for term in penalized.terms]
    constrained = model.solve(radius=radii)
    assert [term.lam for term in constrained.terms] == pytest.approx([0.1, 0.2], rel=1e-8)
    assert_allclose(constrained.coef, penalized.coef, atol=1e-10)
    assert model.solve(radius=[100, radii[1]]).terms[0].lam == 0


def test_least_multipliers_follow_the_order_of_the_terms():
    # At b = 1 both radii bind, and the gradient condition is lam1 + 3 lam2 = 3.
    fit = lf.Model(None, [4], [lf.L1(), lf.L1() + lf.SquaredL2()], loss="rss/2").solve(radius=[1, 2])
    assert [term.lam for term in fit.terms] == pytest.approx([0, 1])
    assert_allclose([term.lam_interval for term in fit.terms], [(0, 3), (0, 1)], atol=1e-9)


def test_constraints_give_a_minimum_radius_and_an_interval():
    model = lf.Model(None, [4, 7], lf.L1() + lf.SquaredL2(), loss="rss/2", constraints=Bounds(1, 2))
    assert model.lam_max() == pytest.approx(2, rel=1e-12)
    assert model.solve(radius=4).lam_interval == pytest.approx((2, np.inf), rel=1e-12)
    assert model.solve(radius=12).lam_interval == pytest.approx((0, 0.4), rel=1e-12)
    with pytest.raises(lf.InputError, match="least feasible radius under the constraints is 4"):
        model.solve(radius=3)
    assert (
        lf.Model(*make_data(), ELASTIC_NET, constraints=LinearConstraint(np.ones(8), 1, 1)).lam_max()
        == np.inf
    )


def test_radius_within_a_jump_of_the_norm():
    # The columns are equal, so at lam = 1 any split of b1 + b2 = 3 is optimal.
    terms = [lf.L1([[1, 0]]) / 2 + lf.GroupL2([[0]]) / 2, lf.L1([[0, 1]])]
    model = lf.Model([[1, 1]], [4], terms, intercept=False, loss="rss/2")
    fit = model.solve(lam=[None, 1], radius=[1, None])
    assert_allclose(fit.coef, [1, 2])
    assert fit.terms[0].lam == pytest.approx(1, rel=1e-11)


def test_inactive_radius_selects_a_minimizer_within_it():
    terms = [lf.L1([[1, 0]]) + lf.SquaredL2([[1, 0]]), lf.L1()]
    model = lf.Model([[1, 1]], [4], terms, intercept=False, loss="rss/2")
    assert model.radius_max(0, lam=[None, 1]) == pytest.approx(0, abs=1e-12)
    fit = model.solve(lam=[None, 1], radius=[0.75, None])
    assert fit.terms[0].lam == 0
    assert_allclose(fit.coef, [0.5, 2.5])


def test_radius_max_is_the_least_sum_over_the_minimizers():
    X, y = make_data(5)
    coef = cp.Variable(8)
    penalty = 0.7 * cp.norm1(coef) + 0.15 * cp.sum_squares(coef)
    expected = cp.Problem(cp.Minimize(penalty), [X @ coef + cp.Variable() == y]).solve("CLARABEL")
    assert lf.Model(X, y, ELASTIC_NET).radius_max() == pytest.approx(expected, rel=1e-6)


def test_face_gives_df_merged_levels_and_refit():
    X, y = make_data()
    fit = pickle.loads(pickle.dumps(lf.Model(X, y, ELASTIC_NET).solve(radius=1)))
    support = fit.coef != 0
    singular_values = np.linalg.svd((X - X.mean(axis=0))[:, support], compute_uv=False)
    assert fit.df == pytest.approx(np.sum(singular_values**2 / (singular_values**2 + 0.3 * 30 * fit.lam)))
    assert_array_equal(fit.terms[0].zero, np.tile(~support, 2))
    assert_allclose(fit.refit().coef[support], lf.ols(X[:, support], y).solve().coef)
    signal = lf.Model(None, [1, 1, 5, 5], TERMS["fused ridge"]).solve(radius=4)
    assert [(row["first"], row["last"]) for row in signal.merged().to_dicts()] == [(0, 1), (2, 3)]


def test_large_sum_uses_a_structured_solver():
    X, y = make_data(100, 400)
    model = lf.elastic_net(sp.csr_array(X * np.logspace(-3, 3, 400)), y + 1e6, standardize=True)
    penalized = model.solve(lam=0.2)
    constrained = model.solve(radius=penalized.norm)
    assert constrained.solver == "working set"
    assert constrained.lam == pytest.approx(0.2, rel=1e-11)


def test_certificate_tests_the_radius_and_the_multiplier():
    optimum = lf.Model(*make_data(), ELASTIC_NET).solve(radius=1).optimum
    assert optimum.certificate.ok
    wrong_radius = optimum.hyperparameters.replace_term(0, radius=1 + 1e-9)
    assert not replace(optimum, hyperparameters=wrong_radius).certificate.ok
    assert not replace(optimum, lam=(optimum.lam[0] * (1 + 1e-9),)).certificate.ok


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: -1 * lf.L1(), "factor of a term"),
        (lambda: lf.L1() * lf.L1(), "factor of a term"),
        (lambda: lf.L1() + 1, "Only a term"),
        (lambda: lf.L1() - lf.SquaredL2(), "not convex"),
        (lambda: lf.Model(None, [1], 0 * lf.L1()), "all 0"),
        (lambda: lf.elastic_net(None, [1], l1_ratio=2), "l1_ratio"),
    ],
)
def test_invalid_sums_are_rejected(build, message):
    with pytest.raises(lf.InputError, match=message):
        build()


@pytest.mark.parametrize("loss", ["poisson", lf.Huber(0.5), lf.Quantile(0.3)])
def test_other_losses_round_trip(loss):
    X, y = make_data()
    model = lf.Model(X, np.abs(y).round(), ELASTIC_NET, loss=loss)
    penalized = model.solve(lam=0.05)
    constrained = model.solve(radius=penalized.norm)
    assert_allclose(constrained.coef, penalized.coef, atol=1e-6)
    lower, upper = constrained.lam_interval
    assert 0.048 < lower < 0.05 * (1 + 1e-9)
    assert 0.05 * (1 - 1e-9) < upper < 0.055


def test_separated_classes_give_an_infinite_radius_max():
    model = lf.Model([[-2], [-1], [1], [2]], [0, 0, 1, 1], ELASTIC_NET, loss="logistic")
    assert model.radius_max() == np.inf
    fit = model.solve(radius=0.7 * 20 + 0.15 * 20**2)
    assert fit.coef == pytest.approx([20])
    assert fit.lam == pytest.approx(np.exp(-20) / 2 / (0.7 + 0.3 * 20), rel=1e-6)


def test_convex_summand_agrees_with_the_built_in_term():
    X, y = make_data()
    expected = lf.Model(X, y, ELASTIC_NET).solve(lam=0.2)
    fit = lf.Model(X, y, 0.7 * lf.Convex(cp.norm1) + 0.15 * lf.SquaredL2()).solve(lam=0.2)
    assert_allclose(fit.coef, expected.coef, atol=1e-12)
    assert fit.norm == pytest.approx(expected.norm, rel=1e-12)


def test_box_around_zero_leaves_lam_max_unchanged():
    X, y = make_data()
    bounded = lf.Model(X, y, SPARSE_GROUP, constraints=Bounds(-0.2, 0.3))
    assert bounded.lam_max() == pytest.approx(lf.Model(X, y, SPARSE_GROUP).lam_max(), rel=1e-11)


def test_wide_elastic_net_ends_at_the_least_sum():
    X, y = make_data(60, 600)
    model = lf.elastic_net(X, y)
    end = model.solve(lam=0)
    assert_allclose(end.fitted, y, atol=1e-9)
    assert model.radius_max() == pytest.approx(end.norm)
    assert 0 < end.norm - model.solve(lam=1e-5).norm < 1e-4 * end.norm


def test_large_sum_of_norms_equals_separate_terms():
    y = np.random.default_rng(0).normal(size=6000).cumsum()
    expected = lf.fused_lasso(None, y, loss="rss/2").solve(lam=[0.5, 5])
    model = lf.Model(None, y, 0.1 * lf.L1() + lf.L1(lf.chain()), loss="rss/2")
    fit = model.solve(radius=0.1 * expected.terms[0].norm + expected.terms[1].norm)
    assert fit.lam == pytest.approx(5, rel=1e-10)
    assert_allclose(fit.coef, expected.coef, atol=1e-9)


@pytest.mark.parametrize("loss", ["rss/2n", "poisson"])
@pytest.mark.parametrize("name", ["elastic net", "sparse group"])
def test_dual_value_of_a_sum_is_clarabels_multiplier(name, loss):
    X, y = make_data()
    fit = lf.Model(X, np.abs(y), TERMS[name], loss=loss).solve(radius=0.2, solver="clarabel")
    assert fit.dual_value == pytest.approx(fit.lam, rel=1e-3)
    assert fit.dual_value != fit.lam


@pytest.mark.parametrize("loss", ["rss/2n", "poisson", lf.Huber(0.5)])
@pytest.mark.parametrize("other_lam", [0.0, 0.05])
def test_tie_rule_holds_within_the_radius_of_a_sum(other_lam, loss):
    rng = np.random.default_rng(2)
    X = rng.normal(size=(3, 7))
    D = np.diff(np.eye(7), axis=0)[:2]
    terms = [lf.L1() + 0.5 * lf.SquaredL2(), lf.L1(D)]
    model = lf.Model(X, [6.0, 1.0, 3.0], terms, intercept=False, loss=loss)
    min_radius = model.radius_max(0, lam=[None, other_lam])
    free_radius = model.solve(lam=[0, other_lam]).terms[0].norm
    assert free_radius > 1.0001 * min_radius
    radius = (min_radius + free_radius) / 2
    fit = model.solve(radius=[radius, None], lam=[None, other_lam])

    b = cp.Variable(7)
    penalty = cp.norm1(b) + cp.sum_squares(b) / 2
    constraints = [X @ b == X @ fit.coef, penalty <= radius]
    objectives = [penalty + cp.norm1(D @ b)]
    if other_lam:
        constraints.append(cp.norm1(D @ b) <= fit.terms[1].norm + 1e-10)
        objectives = [cp.norm(D @ b), cp.norm(b)]
    expected_ranges = [
        cp.Problem(sense(b[6]), constraints).solve("CLARABEL") for sense in (cp.Minimize, cp.Maximize)
    ]
    for objective in objectives:
        constraints.append(
            objective <= cp.Problem(cp.Minimize(objective), constraints).solve("CLARABEL") + 1e-9
        )
    assert_allclose(fit.coef, b.value, atol=1e-4)
    assert_allclose(fit.coef_ranges()[6], expected_ranges, atol=1e-4)
    assert fit.terms[0].lam == 0
    assert not fit.unique


def test_radius_interval_of_terms_that_share_a_column():
    # Both terms have the slope 1 on a copy of the column, so b1 + b2 = 4 can be split in any way.
    terms = [lf.L1([[1, 0, 0]]) + lf.SquaredL2([[0, 0, 1]]), lf.L1([[0, 1, 0]])]
    model = lf.Model([[1, 1, 0], [0, 0, 1]], [5, 0], terms, intercept=False, loss="rss/2")
    assert model.solve(lam=[1, 1]).terms[0].radius_interval == pytest.approx((0, 4))
    fit = model.solve(radius=[1, None], lam=[None, 1])
    assert_allclose(fit.coef, [1, 3, 0], atol=1e-12)
    assert fit.terms[0].radius_interval == pytest.approx((0, 4))
    assert fit.unique
    plain = lf.Model([[1, 1]], [5], [lf.L1([[1, 0]]), lf.L1([[0, 1]])], intercept=False, loss="rss/2")
    assert plain.solve(lam=[1, 1]).terms[0].radius_interval == pytest.approx((0, 4))


def test_radius_max_of_a_wide_sparse_group_model():
    X, y = make_data(30, 400)
    model = lf.Model(X, y, lf.L1() + lf.GroupL2(np.arange(400) // 5, weights=np.ones(80)), intercept=False)
    b = cp.Variable(400)
    penalty = cp.norm1(b) + cp.sum(cp.norm(cp.reshape(b, (80, 5), order="C"), axis=1))
    expected = cp.Problem(cp.Minimize(penalty), [X @ b == y]).solve("CLARABEL")
    assert model.radius_max() == pytest.approx(expected, rel=1e-7)


def test_radius_max_of_a_sum_beside_another_sum():
    rng = np.random.default_rng([18, 3])
    X = rng.normal(size=(4, 7))
    y = 3 * rng.normal(size=4)
    X[:, 1] = X[:, 0]
    term = lf.L1() + 0.5 * lf.SquaredL2()
    expected = lf.Model(X, y, term, intercept=False).solve(lam=0)
    model = lf.Model(X, y, [term, lf.L1(lf.chain()) + lf.SquaredL2(lf.chain())], intercept=False)
    assert_allclose(model.solve(radius=[model.radius_max(0), 1e4]).coef, expected.coef, atol=1e-10)


def test_lam_max_under_linear_constraints_needs_no_search(monkeypatch):
    rng = np.random.default_rng(0)
    design = rng.standard_normal((40, 12))
    response = design[:, :3].sum(axis=1) + rng.standard_normal(40)
    term = 0.5 * lf.L1() + lf.GroupL2(np.arange(12) // 4) + lf.GroupL2(np.arange(12) % 3)
    model = lf.Model(design, response, term, constraints=LinearConstraint(lf.chain(12).matrix, ub=0))
    with monkeypatch.context() as patch:
        patch.delattr(MultiplierSearch, "find_threshold")
        lam_max = model.lam_max()
    assert model.solve(lam=1.001 * lam_max).norm == 0
    assert model.solve(lam=0.999 * lam_max).norm > 0


def test_radius_is_met_although_rounding_separates_the_multipliers(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((30, 4))
    model = lf.Model(X, X[:, 0] + rng.standard_normal(30), lf.L1() + lf.SquaredL2())
    expected = model.solve(fraction=0.5)
    solve_at_radius = MultiplierSearch.solve_at_radius

    def solve_with_inconsistent_lam(search, radius, initial_lam):
        optimum = solve_at_radius(search, radius, initial_lam)
        bounded = search.route.solve_with_summand_radii(optimum, {1: optimum.expanded.compute_norm(1)})
        bounded.expanded.iterate.lam[1] *= 1 + 1e-11
        return bounded

    monkeypatch.setattr(MultiplierSearch, "solve_at_radius", solve_with_inconsistent_lam)
    fit = model.solve(fraction=0.5)
    assert fit.certificate.ok
    assert fit.lam == pytest.approx(expected.lam, rel=1e-12)
