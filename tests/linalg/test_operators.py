"""Every operator against dense linear algebra."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp

from l1forms.linalg.basis import Basis
from l1forms.linalg.operator import scatter_values
from l1forms.linalg.operators.cyclic import CyclicOperator
from l1forms.linalg.operators.difference import DifferenceOperator, SplineBasis
from l1forms.linalg.operators.graph import ChainOperator, GraphOperator
from l1forms.linalg.operators.selection import IdentityOperator, SelectionOperator
from l1forms.linalg.operators.sparse import SparseOperator
from l1forms.linalg.stacked import StackedOperator, restrict_rows
from l1forms.linalg.structure_detection import detect_operator, to_canonical_csr

P = 24


def draw_edges(rng, nodes):
    tails = rng.integers(nodes, size=40)
    return tails, (tails + rng.integers(1, nodes, size=40)) % nodes


def draw_spacings(rng, order, cyclic=False):
    return [rng.uniform(0.5, 2, P if cyclic else P - j) for j in range(1, order)]


OPERATOR_FACTORIES = {
    "identity": lambda rng: IdentityOperator(P),
    "selection": lambda rng: SelectionOperator(P, rng.integers(P, size=30), rng.normal(size=30)),
    "chain": lambda rng: ChainOperator(P),
    "weighted chain": lambda rng: ChainOperator(P, rng.uniform(0.5, 2, P - 1)),
    "graph": lambda rng: GraphOperator(P, *draw_edges(rng, P), rng.normal(size=40)),
    "grounded graph": lambda rng: GraphOperator(P, *draw_edges(rng, P + 1), 1.0),
    "linear": lambda rng: DifferenceOperator(P, draw_spacings(rng, 2)),
    "cubic": lambda rng: DifferenceOperator(P, draw_spacings(rng, 4), rng.uniform(0.5, 2, P - 4)),
    "cyclic linear": lambda rng: CyclicOperator(P, draw_spacings(rng, 2, True), shift=-1),
    "cyclic quadratic": lambda rng: CyclicOperator(P, draw_spacings(rng, 3, True), rng.uniform(0.5, 2, P)),
    "cyclic cubic": lambda rng: CyclicOperator(P, draw_spacings(rng, 4, True)),
    "general": lambda rng: SparseOperator(rng.normal(size=(15, P))),
    "dependent": lambda rng: SparseOperator(rng.normal(size=(30, 9)) @ rng.normal(size=(9, P))),
}


def assert_close(actual, expected, tolerance=1e-9):
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * max(1, np.abs(expected).max(initial=0))
    )


def get_csr_pattern(matrix):
    return matrix.indices, matrix.indptr


def build_differences(p, order):
    return sp.csr_array(np.diff(np.eye(p), order, axis=0))


def build_grid_differences(side):
    D = build_differences(side, 2)
    eye = sp.eye_array(side)
    return sp.vstack([sp.kron(D, eye), sp.kron(eye, D)], "csr")


def check_null_space(A, basis, has_independent_rows, solve_duals, solve_particular, rng):
    """Check a null space of the active rows `A`. Both solvers take and return vectors over those rows."""
    N = basis.matrix.toarray()
    rank = np.linalg.matrix_rank(A) if len(A) else 0
    assert N.shape == basis.shape == (A.shape[1], A.shape[1] - rank)
    assert not N.size or np.linalg.matrix_rank(N) == N.shape[1]
    assert has_independent_rows == (rank == len(A))
    assert_close(A @ N, 0, 1e-11)
    g = rng.normal(size=len(A)) @ A
    v = A @ rng.normal(size=A.shape[1])
    assert_close(solve_duals(g) @ A, g)
    assert_close(A @ solve_particular(v), v)


def check_active_rows(D, active_mask, rng):
    null_space = D.compute_null_space(active_mask)

    def solve_duals(g):
        u = null_space.solve_duals(g)
        assert_close(u[~active_mask], 0)
        return u[active_mask]

    def solve_particular(v):
        return null_space.solve_particular(scatter_values(v, active_mask, len(active_mask)))

    check_null_space(
        D.matrix.toarray()[active_mask],
        null_space.basis,
        null_space.has_independent_rows,
        solve_duals,
        solve_particular,
        rng,
    )


@pytest.mark.parametrize("kind", OPERATOR_FACTORIES)
def test_products(kind):
    rng = np.random.default_rng(0)
    D = pickle.loads(pickle.dumps(OPERATOR_FACTORIES[kind](rng)))
    A = D.matrix.toarray()
    b = rng.normal(size=P)
    u = rng.normal(size=D.shape[0])
    assert_close(D.matvec(b), A @ b)
    assert_close(D.rmatvec(u), u @ A)
    assert_close(D.abs_matvec(b), abs(A) @ b)
    assert_close(D.abs_matvec(np.broadcast_to(3.0, P)), 3 * abs(A).sum(axis=1))
    assert_close(D.abs_rmatvec(u), u @ abs(A))
    assert_close(D.scale_rows(abs(u)).matrix.toarray(), abs(u)[:, None] * A)


@pytest.mark.parametrize("kind", OPERATOR_FACTORIES)
def test_null_spaces(kind):
    rng = np.random.default_rng(1)
    D = OPERATOR_FACTORIES[kind](rng)
    q = D.shape[0]
    for inactive_count in (0, 1, 2, 2, 3, 3, 4, 6, q // 2, q - 2, q - 1, q):
        check_active_rows(D, rng.permutation(q) >= inactive_count, rng)


@pytest.mark.parametrize("kind", OPERATOR_FACTORIES)
def test_bases(kind):
    rng = np.random.default_rng(2)
    D = OPERATOR_FACTORIES[kind](rng)
    basis = D.compute_null_space(rng.permutation(D.shape[0]) < 8).basis
    N = basis.matrix.toarray()
    X = rng.normal(size=(5, P))
    z = rng.normal(size=N.shape[1])
    v = rng.normal(size=P)
    weights = rng.uniform(0.5, 2, P)
    gram = N.T * weights @ N
    assert_close(basis.matvec(z), N @ z)
    assert_close(basis.rmatvec(v), v @ N)
    if isinstance(basis, SplineBasis):  # each stored entry counts as at least 0.25
        assert_close(
            basis.abs_rmatvec(v),
            v @ sp.csr_array((basis.matrix.data.clip(0.25), *get_csr_pattern(basis.matrix))),
        )
    else:
        assert_close(basis.abs_rmatvec(v), v @ abs(N))
    assert_close(basis.restrict_columns(X), X @ N)
    assert_close(basis.compute_gram(weights).toarray(), gram)
    assert_close(basis.factorize_gram(weights).solve(gram @ z), z)
    assert_close(basis.compute_coordinates(v), np.linalg.lstsq(N, v)[0])
    assert not basis.factorize_gram(weights).is_singular()
    assert basis.factorize_gram(weights * (N[:, 0] == 0)).is_singular()


@pytest.mark.parametrize("kind", ["linear", "cubic", "cyclic linear", "cyclic cubic"])
@pytest.mark.parametrize("knots", [[0, 1], [3, 11], [0, 5, 6, 7, 19]])
def test_spline_jumps_equal_the_knot_rows(kind, knots):
    D = OPERATOR_FACTORIES[kind](np.random.default_rng(3))
    splines = D.get_face(~np.isin(np.arange(D.shape[0]), knots)).basis
    assert_close(splines.jumps.matrix.toarray(), (D.matrix @ splines.matrix).toarray()[knots])
    assert_close(splines.matrix.sum(axis=1), np.ones(P))


def test_duals_stay_accurate_on_long_cubic_pieces():
    rng = np.random.default_rng(4)
    p = 20_000
    x = np.cumsum(rng.exponential(size=p))
    D = DifferenceOperator(p, [(x[j:] - x[:-j]) / j for j in (1, 2, 3)])
    null_space = D.compute_null_space(rng.random(p - 4) > 5e-4)
    g = rng.normal(size=p)
    g -= null_space.basis.matvec(null_space.basis.compute_coordinates(g))
    u = null_space.solve_duals(g)
    assert (abs(D.rmatvec(u) - g) <= 1e-14 * abs(u).max() * D.abs_rmatvec(np.ones(len(u)))).all()


def test_rounding_error_in_a_basis_counts_as_singular():
    basis = Basis(sp.csr_array([[1.0, 1e-16], [0.0, 1.0]]))
    assert basis.factorize_gram(np.array([1.0, 0.0])).is_singular()


@pytest.mark.parametrize("active_fraction", [1, 0.9, 0.6, 0.3])
@pytest.mark.parametrize(
    "matrix",
    [build_grid_differences(20), build_differences(400, 3), np.ones((1, 400))],
    ids=["grid", "band", "sum"],
)
def test_nested_dissection_null_spaces(matrix, active_fraction):
    rng = np.random.default_rng(5)
    check_active_rows(SparseOperator(matrix), rng.random(matrix.shape[0]) < active_fraction, rng)


def test_a_large_null_space_stays_sparse_and_exact():
    D = build_grid_differences(50)
    for active_fraction in (0.95, 0.4):
        active_mask = np.random.default_rng(6).random(D.shape[0]) < active_fraction
        N = SparseOperator(D).compute_null_space(active_mask).basis.matrix
        assert N.nnz < 30 * D.shape[1]
        assert abs(D[active_mask] @ N).max() < 4 * 64 * np.finfo(float).eps * abs(N).max()


@pytest.mark.parametrize("seed", range(30))
def test_stacked_operators(seed):
    rng = np.random.default_rng(seed)
    operators = [
        OPERATOR_FACTORIES[kind](rng) for kind in rng.choice(list(OPERATOR_FACTORIES), rng.integers(2, 4))
    ]
    masks = [rng.random(D.shape[0]) < rng.uniform(0, 0.5) for D in operators]
    stacked = StackedOperator(P, operators, masks)
    split_indices = np.cumsum([rows.sum() for rows in masks])[:-1]
    check_null_space(
        np.vstack([D.matrix.toarray()[rows] for D, rows in zip(operators, masks)]),
        stacked.basis,
        stacked.has_independent_rows,
        lambda g: np.concatenate([u[rows] for u, rows in zip(stacked.solve_duals(g), masks)]),
        lambda v: stacked.solve_particular(
            [
                scatter_values(values, rows, len(rows))
                for values, rows in zip(np.split(v, split_indices), masks)
            ]
        ),
        rng,
    )


CYCLIC_DIFFERENCE = np.roll(np.eye(9), 1, axis=1) - np.eye(9)


@pytest.mark.parametrize(
    ("matrix", "kind"),
    [
        (2 * np.eye(9)[[3, 1, 1]], SelectionOperator),
        (build_differences(9, 1), ChainOperator),
        (-build_differences(9, 1), GraphOperator),
        (np.vstack([CYCLIC_DIFFERENCE, np.eye(9)]), GraphOperator),
        (build_differences(9, 2), DifferenceOperator),
        (-3 * build_differences(9, 4), DifferenceOperator),
        (CYCLIC_DIFFERENCE @ CYCLIC_DIFFERENCE @ CYCLIC_DIFFERENCE, CyclicOperator),
        (CYCLIC_DIFFERENCE.T @ CYCLIC_DIFFERENCE, CyclicOperator),
        (CYCLIC_DIFFERENCE.T @ CYCLIC_DIFFERENCE + 1e-15 * np.eye(9), SparseOperator),
        (build_differences(9, 2)[::-1], SparseOperator),
        (abs(build_differences(9, 1)), SparseOperator),
    ],
)
def test_detected_operator_equals_the_matrix(matrix, kind):
    D = detect_operator(to_canonical_csr(matrix))
    assert type(D) is kind
    assert (D.matrix != to_canonical_csr(matrix)).nnz == 0


def test_large_products_with_a_basis_drop_cancelled_entries():
    p = 400
    D = DifferenceOperator(p, [np.random.default_rng(7).uniform(0.5, 2, p - 1)])
    active_mask = np.arange(p - 2) % 10 > 0
    product = restrict_rows(D.matrix, D.compute_null_space(active_mask).basis)
    assert_close(product.toarray(), (D.matrix @ D.get_face(active_mask).basis.matrix).toarray())
    assert product[active_mask].nnz < 0.1 * active_mask.sum()


def test_large_basis_detects_a_column_without_weight():
    basis = Basis(build_differences(200, 1).T.tocsr())
    weights = np.ones(200)
    assert not basis.factorize_gram(weights).is_singular()
    weights[:2] = 0
    assert basis.factorize_gram(weights).is_singular()


def test_compiled_cumulative_sums_give_identical_splines_and_duals(monkeypatch):
    rng = np.random.default_rng(0)
    D = DifferenceOperator(200, [rng.uniform(0.5, 2, 199), rng.uniform(0.5, 2, 198)])
    knots = np.array([20, 21, 90])
    gradient = rng.normal(size=200)
    expected = SplineBasis(D, knots)
    expected_duals = expected.solve_duals(gradient, np.ones(3))
    monkeypatch.setattr("l1forms.linalg.operators.difference.MIN_COMPILED_LENGTH", 0)
    basis = SplineBasis(D, knots)
    np.testing.assert_array_equal(basis.matrix.toarray(), expected.matrix.toarray())
    np.testing.assert_array_equal(basis.solve_duals(gradient, np.ones(3)), expected_duals)
