from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import l1forms as lf

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "a": RNG.normal(size=48),
        "b": RNG.normal(size=48),
        "power": np.tile([4, 6, 10], 16),
        "bonus": np.repeat([1, 2], 24),
        "years": RNG.uniform(0.5, 2, 48),
        "y": RNG.poisson(3, 48) + 1,
        "sold": RNG.choice(["no", "yes"], 48),
    }
)
X = TABLE[["a", "b"]]
FACTORS = TABLE[["power", "bonus"]].apply(pd.Categorical, ordered=True)
Y = TABLE.y
NUMERIC = "--response y --columns a,b"
MODELS = {
    "logistic": (
        "--response sold --columns a,b --loss logistic",
        lambda: lf.lasso(X, TABLE.sold, loss="logistic"),
    ),
    "poisson": (
        f"{NUMERIC} --loss poisson --exposure years",
        lambda: lf.lasso(X, Y, loss="poisson", offset=np.log(TABLE.years)),
    ),
    "gamma": (f"{NUMERIC} --loss gamma", lambda: lf.lasso(X, Y, loss="gamma")),
    "tweedie": (f"{NUMERIC} --loss 'Tweedie(1.5)'", lambda: lf.lasso(X, Y, loss=lf.Tweedie(1.5))),
    "huber": (f"{NUMERIC} --loss huber:1", lambda: lf.lasso(X, Y, loss=lf.Huber(1))),
    "quantile": (f"{NUMERIC} --loss quantile:0.7", lambda: lf.lasso(X, Y, loss=lf.Quantile(0.7))),
    "elastic net": (f"{NUMERIC} --l1-ratio 0.7", lambda: lf.elastic_net(X, Y, 0.7)),
    "sum": (
        f"{NUMERIC} --penalty '2e-1*l1 + group_l2' --group a,b",
        lambda: lf.Model(X, Y, 0.2 * lf.L1() + lf.GroupL2([["a", "b"]])),
    ),
    "adaptive": (f"{NUMERIC} --adaptive-weights 2", lambda: lf.lasso(X, Y).with_adaptive_weights(2)),
    "interaction": (
        "--response y --columns power,bonus --order power,bonus --interaction power:bonus "
        "-D grid:power:bonus -D chain:power -D chain:bonus",
        lambda: lf.generalized_lasso(
            FACTORS,
            Y,
            lf.stack(lf.grid(on="power:bonus"), lf.chain("power"), lf.chain("bonus")),
            interactions=[("power", "bonus")],
        ),
    ),
}


@pytest.fixture(autouse=True)
def write_table(run_cli):
    TABLE.to_csv("t.csv", index=False)


@pytest.mark.parametrize("name", MODELS)
def test_options_match_the_python_model(run_cli, name):
    options, build_model = MODELS[name]
    expected = build_model().solve(fraction=0.5)
    record = run_cli(f"solve t.csv {options} --fraction 0.5 --json --save fit.json -o coef.csv").record
    assert record["coef"] == pytest.approx(expected.coef, rel=1e-8, abs=1e-12)
    assert record["lam"] == pytest.approx(expected.lam, rel=1e-8)
    assert run_cli("predict fit.json t.csv --json").record["prediction"] == pytest.approx(expected.fitted)
    assert "certified" in run_cli(f"solve t.csv {options} --lam 0.01").stdout


def test_problem_file_declares_a_sum_with_a_fraction(run_cli):
    Path("p.toml").write_text("""
        version = 1
        [data]
        file = "t.csv"
        response = "y"
        columns = ["power", "bonus"]
        exposure = "years"
        order = { power = "numeric", bonus = "numeric" }
        [model]
        loss = "poisson"
        interactions = [["power", "bonus"]]
        [[terms]]
        penalty = "sum"
        fraction = 0.4
        parts = [
            { penalty = "squared_l2", factor = 0.5 },
            { penalty = "l1", D.builder = "kron", D.parts = [{ builder = "chain", on = "power" }, "bonus"] },
        ]
    """)
    term = 0.5 * lf.SquaredL2() + lf.L1(lf.kron(lf.chain("power"), "bonus"))
    options = {"loss": "poisson", "offset": np.log(TABLE.years), "interactions": [("power", "bonus")]}
    expected = lf.Model(FACTORS, Y, term, **options).solve(fraction=0.4).coef
    assert lf.load_problem("p.toml").solve().coef == pytest.approx(expected, abs=1e-9)
    assert run_cli("solve p.toml --json").record["coef"] == pytest.approx(expected, abs=1e-9)
    assert run_cli("solve p.toml --lam 0.1 --json").record["lam"] == 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--loss poison", "Did you mean 'poisson'"),
        ("--loss tweedie", "tweedie:1.5"),
        ("--loss 'huber(__import__)'", "huber:1.35"),
        ("--exposure years", "--loss poisson"),
        ("--loss poisson --exposure a --columns b", "line 3, column 'a'"),
        ("--loss gamma --response a --columns b", "line 3, column 'a'"),
        ("--interaction a:b", "--factor NAME"),
        ("--interaction a", "NAME:NAME"),
        ("--penalty 'l1 - l1'", "0.7*l1"),
        ("--objective ridge --l1-ratio 0.5", "elastic-net"),
        ("--l1-ratio 2", "--l1-ratio"),
        ("--fraction 0.5", "only one"),
    ],
)
def test_invalid_option_names_its_fix(run_cli, options, message):
    columns = "" if "--columns" in options else "--columns a,b"
    assert message in run_cli(f"solve t.csv --response y {columns} --lam 0.1 {options}", 2).stderr


@pytest.mark.parametrize("name", ["interaction", "adaptive"])
def test_audit_accepts_the_coefficients_of_solve(run_cli, name):
    options = f"t.csv {MODELS[name][0]} --fraction 0.5"
    run_cli(f"solve {options} -o coef.csv")
    assert run_cli(f"audit {options} --coef coef.csv --json").record["ok"]


def test_audit_names_its_requirement(run_cli):
    Path("coef.csv").write_text("1\n2\n")
    assert (
        "requires the squared loss"
        in run_cli(f"audit t.csv {NUMERIC} --loss poisson --coef coef.csv", 2).stderr
    )


def test_compare_ranks_models_with_a_quantile_loss(run_cli):
    options = f"{NUMERIC} --loss quantile:0.7 --objectives lasso,ols --grid 2 --folds 2 --json"
    assert sorted(run_cli(f"compare t.csv {options}").record["names"]) == ["lasso", "ols"]


def test_a_mean_claim_size_of_zero_is_ignored_only_at_weight_zero(run_cli):
    counts = np.arange(48) % 3
    sizes = Y * (counts > 0)
    X.assign(size=sizes, count=counts).to_csv("sizes.csv", index=False)
    has_claims = counts > 0
    expected = lf.lasso(X[has_claims], Y[has_claims], loss="gamma", sample_weight=counts[has_claims])
    expected_coef = pytest.approx(expected.solve(lam=0.001).coef, abs=1e-12)
    assert lf.lasso(X, sizes, loss="gamma", sample_weight=counts).solve(lam=0.001).coef == expected_coef
    command = "solve sizes.csv --response size --loss gamma --lam 0.001"
    assert run_cli(f"{command} --sample-weight count --json").record["coef"] == expected_coef
    assert "line 2, column 'size'" in run_cli(command, exit_status=2).stderr
    with pytest.raises(lf.InputError, match=r"y\[0\] is 0"):
        lf.lasso(X, sizes, loss="gamma", sample_weight=counts + 1)


def test_the_notes_on_separated_classes_name_options(run_cli):
    Path("separated.csv").write_text("dose,y\n1,0\n2,0\n3,1\n4,1\n")
    arguments = "separated.csv --response y --loss logistic"
    output = run_cli(f"path {arguments}").stdout
    assert output.splitlines()[0].endswith(")")
    assert "Pass --lam-min" in output
    assert "Pass --radius or --lam" in run_cli(f"solve {arguments} --fraction 0.5", exit_status=2).stderr


def test_a_saved_fit_keeps_its_classes(run_cli):
    TABLE.to_csv("sales.csv", index=False)
    run_cli("solve sales.csv --response sold --columns a,b --loss logistic --lam 0.01 --save fit.json")
    assert lf.load_fit("fit.json").classes == ("no", "yes")
