"""A form as text, as LaTeX and as a script."""

import pickle
import re
import subprocess
import sys

import cvxpy as cp
import numpy as np
import pytest
import scipy.sparse as sp
from matplotlib.mathtext import MathTextParser
from numpy.testing import assert_allclose
from scipy.optimize import Bounds, LinearConstraint

import l1forms as lf

RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 5)) * [1, 2, 0.5, 1, 1]
ETA = X @ [0.6, -0.3, 0, 0, 0.4]
Y = ETA + RNG.normal(size=40)
COUNTS = RNG.poisson(np.exp(ETA))
WEIGHTS = np.arange(40) % 3
OFFSET = np.linspace(-0.3, 0.3, 40)
FRAME = {"x": X[:, 0], "zone": list("abcd" * 10)}
GROUPS = [[0, 2], [1], [3, 4]]
OPTIONS = {"sample_weight": WEIGHTS, "offset": OFFSET, "standardize": True}
MODELS = {
    "lasso": lambda: lf.lasso(X, Y),
    "ridge": lambda: lf.ridge(X, Y, intercept=False),
    "options": lambda: lf.lasso(sp.csr_array(X), Y, **OPTIONS),
    "weights": lambda: lf.Model(X, Y, lf.L1(weights=[1, 0, 2, np.inf, 1]), loss="rss/n"),
    "groups": lambda: lf.group_lasso(X, Y, GROUPS),
    "elastic net": lambda: lf.elastic_net(X, Y, 0.7),
    "sum": lambda: lf.Model(
        X, Y, lf.L1(lf.chain()) + lf.GroupL2([[0, 1, 2], [3, 4]]) / 3 + lf.L1(lf.trend())
    ),
    "factor": lambda: lf.generalized_lasso(FRAME, Y, lf.all_pairs(on="zone")),
    "positions": lambda: lf.generalized_lasso(None, Y + 100, lf.chain(positions=np.arange(40) % 7)),
    "image": lambda: lf.Model(None, Y[:12].reshape(3, 4), lf.IsotropicTV()),
    "bounds": lambda: lf.lasso(X, Y, constraints=[Bounds(-0.1, 0.3), LinearConstraint(np.ones(5), 0, 0)]),
    "logistic": lambda: lf.lasso(X, Y > 0, loss="logistic"),
    "poisson": lambda: lf.elastic_net(X, COUNTS, loss="poisson", **OPTIONS),
    "gamma": lambda: lf.lasso(X, COUNTS + 0.5, loss="gamma", offset=OFFSET),
    "tweedie": lambda: lf.lasso(X, COUNTS, loss=lf.Tweedie(1.5), sample_weight=WEIGHTS + 1),
    "huber": lambda: lf.lasso(X, Y, loss=lf.Huber(1)),
    "quantile": lambda: lf.lasso(X, Y, loss=lf.Quantile(0.8), sample_weight=WEIGHTS),
    "convex": lambda: lf.Model(X, Y, lf.L1() + 2 * lf.Convex(lambda v: cp.sum_largest(cp.abs(v), 2))),
}


def run_script(form):
    namespace = form.data
    exec(form.to_code(), namespace)
    return namespace


@pytest.mark.parametrize("name", MODELS)
def test_script_gives_the_fit_and_its_multiplier(name):
    model = MODELS[name]()
    fit = model.solve(fraction=0.5)
    constrained = run_script(model.constrained(fit.radius))
    assert float(np.squeeze(constrained["lam"])) == pytest.approx(fit.lam, rel=1e-4)
    assert constrained["problem"].value == pytest.approx(fit.loss, rel=1e-7)
    assert_allclose(constrained["coef"].value, fit.coef, atol=1e-4)
    penalized = run_script(model.penalized(fit.lam))
    assert penalized["bounds"] == [None]
    assert penalized["problem"].value == pytest.approx(fit.loss + fit.lam * fit.norm, rel=1e-7)


@pytest.mark.parametrize("name", MODELS)
def test_display_is_short_and_is_valid_latex(name):
    form = MODELS[name]().constrained(1)
    assert repr(form) == str(form)
    assert len(str(form).splitlines()) <= 8
    assert "c" not in form.data  # every array has a name of its own
    for row in form._repr_latex_().splitlines()[1:-1]:
        formula = row.split("&&")[1].removesuffix(r"\\")
        MathTextParser("path").parse("$" + re.sub(r"\\([lg])e\b", r"\\\1eq", formula) + "$")


def test_text_of_the_lasso():
    assert str(lf.lasso(X, Y).constrained(60)).splitlines() == [
        "minimize    sum_squares(y - (X @ coef + intercept)) / (2 * n)",
        "subject to  norm1(coef) <= 60",
        "where       coef (5), y (40), X (40x5), n = 40",
    ]


def test_data_are_copies_in_the_units_of_the_user():
    model = lf.lasso(X, Y, **OPTIONS)
    form = model.constrained(1)
    assert_allclose(form.data["X"], X, rtol=1e-14)
    form.data["y"][:] = 0
    assert_allclose(form.data["y"], Y)


def test_mixed_script_runs_without_l1forms(tmp_path):
    model = lf.fused_lasso(X, Y)
    parameters = {"lam": [0.05, None], "radius": [None, 0.7]}
    form = model.form(**parameters)
    (tmp_path / "data.pickle").write_bytes(pickle.dumps(form.data))
    script = (
        "import pickle, sys\nsys.modules['l1forms'] = None\n"
        f"globals().update(pickle.load(open('data.pickle', 'rb')))\n{form.to_code()}print(float(lam2))"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, check=True)
    assert float(result.stdout) == pytest.approx(model.solve(**parameters).terms[1].lam, rel=1e-6)


@pytest.mark.parametrize(
    "function",
    [
        lambda v: cp.dotsort(cp.abs(v), np.arange(5.0, 0, -1)),
        lambda v: cp.max(v) - cp.min(v) - 2 * cp.sum(-cp.pos(cp.diff(v))),
        lambda v: cp.sum(cp.abs(v[::-1][:3]) ** 1.5) + cp.norm(cp.hstack([v, 1]), 3),
        lambda v: cp.normNuc(cp.reshape(v[np.arange(5) != 2], (2, 2), order="F").T) / 7,
    ],
)
def test_script_of_a_convex_term_has_the_same_value(function):
    form = lf.Model(X, Y, lf.Convex(function)).penalized(0.3)
    namespace = run_script(form)
    form.coef.value = namespace["coef"].value
    form.intercept.value = namespace["intercept"].value
    assert namespace["objective"].value == pytest.approx(form.problem.objective.value, rel=1e-13)


def test_an_atom_without_a_public_name_displays_but_has_no_script():
    class CustomNorm(cp.norm1):
        pass

    form = lf.Model(X, Y, lf.Convex(CustomNorm)).constrained(1)
    assert "CustomNorm(coef) <= 1" in str(form)
    with pytest.raises(lf.InputError, match="cannot write a CustomNorm"):
        form.to_code()


def test_a_scalar_variable_prints_as_an_entry_of_coef():
    slopes = cp.Variable(2)
    shift = cp.Variable()
    model = lf.from_cvxpy(cp.sum_squares(slopes + shift - 1), cp.norm1(slopes))
    assert "coef[0:2] + coef[2]" in str(model.form(radius=1))
