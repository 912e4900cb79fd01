import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

import l1forms as lf
from l1forms.linalg.operators.difference import DifferenceOperator
from l1forms.linalg.operators.graph import ChainOperator
from l1forms.linalg.operators.grid import GridOperator

UNEVEN = np.array([0.0, 0.5, 2.0, 2.25, 4.0, 7.0, 7.5])
BUILDERS = {
    "chain": lf.chain(7),
    "ring": lf.chain(7, cyclic=True),
    "trend": lf.trend(7, 2),
    "uneven": lf.trend(7, 2, positions=UNEVEN),
    "unsorted": lf.trend(positions=UNEVEN[[3, 0, 6, 1, 5, 2, 4]]),
    "cyclic": lf.trend(7, 2, positions=UNEVEN, cyclic=True, period=9),
    "line": lf.grid((1, 7)),
    "graph": lf.graph([(0, 1), (5, 2), (2, 6)], 7, weights=[1, 0, 2]),
    "pairs": lf.all_pairs(7),
    "apart": lf.stack(lf.chain([6, 2]), lf.trend([0, 4, 1])),
    "part": lf.chain([6, 2, 3]),
    "stack": lf.stack(lf.chain(7), np.eye(7)[:2], lf.trend(7), weights=[2, 1, 0]),
}


@pytest.mark.parametrize("degree", range(4))
def test_even_differences_are_numpys(degree):
    expected = np.diff(np.eye(8), degree + 1, axis=0)
    assert np.array_equal(lf.trend(8, degree), expected)
    assert np.array_equal(lf.trend(8, degree, positions=np.arange(1990, 1998)), expected)


@pytest.mark.parametrize("degree", range(4))
def test_the_null_space_of_uneven_differences_is_the_polynomials(degree):
    D = lf.trend(degree=degree, positions=UNEVEN)
    assert np.allclose(D @ np.vander(UNEVEN, degree + 1), 0, atol=1e-10)
    assert np.linalg.matrix_rank(D) == 6 - degree


def test_a_row_of_a_linear_trend_is_a_difference_of_derivatives():
    assert np.allclose(lf.trend(positions=UNEVEN) @ (3 * np.maximum(UNEVEN - 2, 0)), [0, 3, 0, 0, 0])


def test_cyclic_differences_wrap_around():
    shift = np.roll(np.eye(5), 1, axis=1) - np.eye(5)
    assert np.array_equal(lf.chain(5, cyclic=True), shift)
    assert np.array_equal(lf.trend(5, cyclic=True), shift @ shift)
    assert np.allclose(lf.trend(positions=2 * np.arange(5), cyclic=True), shift @ shift / 2)
    tent = lf.trend(positions=[0, 1, 4], cyclic=True, period=6) @ np.array([0, 1, 0.0])
    assert np.allclose(tent, [-4 / 3, 1 / 3, 1])


@pytest.mark.parametrize("degree", [1, 2, 5])
def test_a_cyclic_trend_matches_the_noncyclic_trend_on_two_periods(degree):
    b = np.random.default_rng(0).normal(size=7)
    twice = lf.trend(degree=degree, positions=np.append(UNEVEN, UNEVEN + 9)) @ np.tile(b, 2)
    assert np.allclose(lf.trend(7, degree, UNEVEN, cyclic=True, period=9) @ b, twice[:7])


def test_a_grid_differences_along_every_axis():
    cube = np.random.default_rng(0).normal(size=(2, 3, 4))
    expected = np.concatenate([np.diff(cube, axis=axis).ravel() for axis in range(3)])
    assert np.allclose(lf.grid(cube.shape) @ cube.ravel(), expected)
    assert lf.grid((2, 3)).labels[0] == "(1, 0) vs (0, 0)"


@pytest.mark.parametrize(
    "D",
    [
        lf.graph([(0, 1), (2, 1)], weights=[2, 3]),
        lf.graph([(0, 1, 2.0), (2, 1, 3.0)]),
        lf.graph(np.array([[0, 1, 2.0], [2, 1, 3.0]])),
        lf.graph({("a", "b"): 2, ("c", "b"): 3}),
        lf.graph(pd.DataFrame({"from": ["a", "c"], "to": ["b", "b"], "w": [2, 3]}), ["a", "b", "c"]),
        lf.graph(iter([("a", 1, 2), (2, "b", 3)]), ["a", "b", "c"]),
    ],
)
def test_edges_in_every_form(D):
    assert np.array_equal(D, [[-2, 2, 0], [0, 3, -3]])


def test_a_stack_scales_its_matrices_and_keeps_their_labels():
    matrices = [lf.chain(["a", "b"]), lf.all_pairs(["b", "c"])]
    for D in (
        lf.stack(*matrices, weights=[1, 3]),
        lf.stack(matrices, weights=[1, 3]),
        lf.stack(matrices, [1, 3]),
    ):
        assert np.array_equal(D, [[-1, 1, 0], [0, -3, 3]])
        assert D.labels == ["b vs a", "c vs b"]


@pytest.mark.parametrize("name", BUILDERS)
def test_a_builder_is_the_matrix_that_it_describes(name):
    D, b = BUILDERS[name], np.arange(7.0) ** 3
    dense = D.toarray()
    assert D.shape == dense.shape == (len(D.labels), 7)
    assert D.rank == np.linalg.matrix_rank(dense)
    assert f"{7 - D.rank} dimension" in D.unpenalized or (D.rank, D.unpenalized) == (7, "nothing")
    assert f"rank {D.rank}" in repr(D)
    N = D.null_space().toarray()
    assert N.shape == (7, 7 - D.rank) and np.linalg.matrix_rank(np.c_[N, np.zeros(7)]) == 7 - D.rank
    assert np.allclose(dense @ N, 0)
    assert sp.issparse(D.matrix) and np.array_equal(D.T.toarray(), dense.T)
    assert np.allclose(D @ b, dense @ b) and np.allclose(dense[:, 0] @ D, dense[:, 0] @ dense)
    assert np.array_equal((2 * D).toarray(), 2 * dense)
    assert np.allclose((D @ cp.Constant(b)).value, dense @ b)
    assert np.array_equal(pickle.loads(pickle.dumps(D)), dense)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("signal", [False, True])
def test_a_builder_fits_as_its_raw_matrix_does(name, signal):
    rng, D = np.random.default_rng(1), BUILDERS[name]
    X, y = (None, rng.normal(size=7)) if signal else (rng.normal(size=(20, 7)), rng.normal(size=20))
    rows = list(range(D.shape[0]))
    for term in lf.L1, lf.SquaredL2, lambda M: lf.GroupL2([rows[:1], rows[1:]], D=M):
        built, raw = (lf.Model(X, y, term(M)).solve(lam=0.05) for M in (D, D.toarray()))
        assert np.allclose(built.coef, raw.coef, atol=1e-9)
        assert np.array_equal(built.terms[0].zero, raw.terms[0].zero)


def test_a_builder_binds_to_an_operator_without_building_a_matrix():
    y = np.zeros(10_000)
    scattered = np.random.default_rng(0).permutation(10_000) ** 1.5
    for D, kind in [
        (lf.chain(10_000), ChainOperator),
        (lf.trend(positions=scattered), DifferenceOperator),
        (lf.grid((100, 100)), GridOperator),
    ]:
        operator = lf.generalized_lasso(None, y, D).canonical.problem.penalties[0].operator
        assert type(operator) is kind and "matrix" not in vars(operator)


def test_a_huge_chain_is_described_without_being_built():
    D = lf.chain(10**7)
    assert D.labels[-1] == "b[9999999] vs b[9999998]"
    assert len(repr(D)) < 400
    with pytest.raises(lf.InputError, match="limit"):
        D.toarray()


def test_a_builder_copies_its_inputs():
    edges, weights, x = np.array([[0, 1]]), np.array([2.0]), UNEVEN.copy()
    graph, trend = lf.graph(edges, 2, weights), lf.trend(positions=x)
    edges[:], weights[:], x[:] = 7, 7, 7
    graph.matrix.data[:] = 0
    assert np.array_equal(graph, [[-2, 2]])
    assert np.array_equal(trend, lf.trend(positions=UNEVEN))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lf.all_pairs(200_000), "limit"),
        (lambda: lf.grid((10**6, 10**6)), "limit"),
        (lambda: lf.chain(10**12), "limit"),
        (lambda: lf.chain(0), "on is 0"),
        (lambda: lf.chain(2.5), "on is 2.5"),
        (lambda: lf.trend(np.linspace(0, 1, 5)), "positions="),
        (lambda: lf.chain({"a", "b"}), "list of column names"),
        (lambda: lf.chain(["a", "b", "a"]), "'a' twice"),
        (lambda: lf.chain("income").shape, "over"),
        (lambda: lf.trend(5, -1), "degree is -1"),
        (lambda: lf.trend(3, 3), "Lower the degree"),
        (lambda: lf.trend(3, positions=[1, 2]), "2 values but needs 3"),
        (lambda: lf.trend(positions=[1, np.nan, 2]), r"positions\[1\] is NaN"),
        (lambda: lf.trend(positions=[1, 2, 4], cyclic=True), "period"),
        (lambda: lf.trend(5, period=5), "cyclic=True"),
        (lambda: lf.grid((2, 0)), "side of the grid is 0"),
        (lambda: lf.grid((2, 3), 5), "6 cells"),
        (lambda: lf.graph([(0, 1), (1, 3)], 3), "Edge 1 leads to 3"),
        (lambda: lf.graph([(0, -1)], 3), "Edge 0 leads to -1"),
        (lambda: lf.graph([(0, 1.5)], 3), "Edge 0 leads to 1.5"),
        (lambda: lf.graph([("north", "suoth")], ["north", "south"]), "'suoth'.*mean 'south'"),
        (lambda: lf.graph([(0, 10**12)]).rank, "limit"),
        (lambda: lf.graph([(1, 1)], 3), "to itself"),
        (lambda: lf.graph([(0, 1), (1,)]), "pairs"),
        (lambda: lf.graph(np.ones((5, 4))), "pairs"),
        (lambda: lf.L1(0.1), r"solve\(lam=0.1\)"),
        (lambda: np.nan * lf.chain(), "NaN"),
        (lambda: lf.chain(pd.Series(list("SMLS"))), "pass its name"),
        (lambda: lf.graph([(0, 1)], weights=[-1]), "0 or more"),
        (lambda: lf.graph([(0, 1, 1)], weights=[1]), "only one"),
        (lambda: lf.stack(), "no parts"),
        (lambda: lf.stack(lf.chain(3), weights=[1, 2]), "one per part"),
        (lambda: lf.stack(lf.chain(3), lf.chain(4)), "3 columns"),
        (lambda: lf.L1([lf.chain(3), lf.chain(3)]), "stack"),
        (lambda: lf.fused_lasso(np.eye(4), np.ones(4), lf.chain(5)), "intercept takes no column"),
        (lambda: lf.fused_lasso(np.eye(4), np.ones(4), lf.chain(["a", "b"])), "no names"),
        (lambda: lf.fused_lasso(np.eye(3), np.ones(3), lf.chain(positions=[1, 2, 1])), "1.0 repeats"),
    ],
)
def test_invalid_input(build, message):
    with pytest.raises(lf.InputError, match=message):
        build()


@pytest.mark.parametrize("factor", [0.25, np.float64(3), -2, 0])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_multiple_of_a_builder_is_a_builder(name, factor):
    D = BUILDERS[name]
    for multiple in factor * D, D * factor, -(-factor * D):
        assert np.allclose(multiple, factor * D.toarray()) and multiple.labels == D.labels
        assert multiple.rank == (D.rank if factor else 0)


def test_a_multiple_needs_no_size_and_keeps_the_positions():
    y, x = [0.0, 2.0, 1.0, 4.0, 3.0], [0, 1, 1, 3, 7]
    for D in lf.chain(), lf.trend(positions=x):
        scaled, plain = (lf.generalized_lasso(None, y, M) for M in (0.5 * D, D))
        assert np.allclose(scaled.solve(lam=0.1).coef, plain.solve(lam=0.05).coef)


def test_a_builder_with_no_size_prints_what_it_is_on():
    assert "chain(on='age'), all_pairs()" in repr(lf.stack(lf.chain("age"), 2 * lf.all_pairs()))


def test_a_stack_scales_matrices_with_no_rows():
    D = lf.stack(lf.all_pairs([0]), lf.chain([1]), lf.trend([2, 3]), lf.chain(4), weights=[2, 2, 2, 2])
    assert np.array_equal(D, 2 * lf.chain(4))


@pytest.mark.parametrize(("p", "degree"), [(2, 1), (3, 1), (3, 2), (4, 3)])
def test_a_short_cycle_is_a_power_of_the_cyclic_difference(p, degree):
    difference = np.roll(np.eye(p), 1, axis=1) - np.eye(p)
    assert np.array_equal(lf.trend(p, degree, cyclic=True), np.linalg.matrix_power(difference, degree + 1))


@pytest.mark.parametrize("indices", [[0, 1, 2], range(3), np.arange(3), (2, 0, 1)])
def test_flat_list_of_indices_selects_columns(indices):
    fit = lf.Model(None, [4, 2, -3, 5], lf.L1(indices), loss="rss/2").solve(lam=1)
    assert fit.coef == pytest.approx([3, 1, -2, 5])


def test_flat_list_mixes_names_and_indices():
    X = dict(zip("abc", np.eye(3)))
    fit = lf.Model(X, [4, 2, 3], lf.L1([0, "c"]), loss="rss/2", intercept=False).solve(lam=1)
    assert fit.coef == pytest.approx([3, 2, 2])
    assert lf.kron([7, 9], lf.chain(2)).labels == ["7: 1 vs 0", "9: 1 vs 0"]


@pytest.mark.parametrize("row", [[1, -1, 0], [1, 0, 0]])
def test_flat_row_of_a_matrix_is_not_read_as_indices(row):
    with pytest.raises(lf.InputError, match="a list of one list"):
        lf.L1(row)
