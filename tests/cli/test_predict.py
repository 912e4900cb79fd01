import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import l1forms as lf

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "km": RNG.normal(size=60),
        "zone": RNG.choice(["North", "South"], 60),
        "power": RNG.choice([4, 6.5, 10], 60),
        "years": RNG.uniform(0.5, 2, 60),
        "claims": RNG.poisson(2, 60),
    }
)
X = TABLE[["km", "zone", "power"]].astype({"power": "category"})
PROBLEM = "t.csv --response claims --order power --loss poisson --exposure years"


def fit_tariff():
    return lf.lasso(X, TABLE.claims, loss="poisson", offset=np.log(TABLE.years)).solve(lam=0.001)


def read_rows(name, delimiter=","):
    return list(csv.reader(Path(name).read_text("utf-8").splitlines(), delimiter=delimiter))


def test_saved_fit_scores_its_training_table(run_cli):
    TABLE.to_csv("t.csv")
    fitted = run_cli(f"solve {PROBLEM} --lam 0.001 --save fit.json --json").record["fitted"]
    run_cli("predict fit.json t.csv -o scored.csv")
    scored = pd.read_csv("scored.csv", index_col=0)
    pd.testing.assert_frame_equal(scored.iloc[:, :-1], TABLE)
    assert scored["prediction"].tolist() == pytest.approx(fitted, rel=1e-12)
    assert fitted == pytest.approx(fit_tariff().fitted, rel=1e-9)
    rates = run_cli("predict fit.json t.csv --no-offset --json").record["prediction"]
    assert rates == pytest.approx(fitted / TABLE.years)
    assert "is an input" in run_cli("predict fit.json t.csv -o t.csv --force", 2).stderr


def test_cv_saves_the_selected_fit(run_cli):
    TABLE.to_csv("t.csv")
    record = run_cli(f"cv {PROBLEM} --grid 4 --folds 3 --rule 1se-paired --save fit.json --json").record
    assert lf.load_fit("fit.json").coef.tolist() == record["fit"]["coef"]


def test_table_in_another_format_keeps_its_cells_as_text(run_cli):
    fit = fit_tariff()
    fit.save("fit.json")
    Path("new.csv").write_text("New policies\n\nnote;Power;years;zone;km\n=1+1;6,50;2;SOUTH;-0,5\n")
    assert "--exposure" in run_cli("predict fit.json new.csv", 2).stderr
    run_cli("predict fit.json new.csv --exposure years -o scored.csv")
    header, row = read_rows("scored.csv", ";")
    expected = fit.predict({"km": [-0.5], "zone": ["South"], "power": [6.5]}, np.log(2)).item()
    assert header == ["note", "Power", "years", "zone", "km", "prediction"]
    assert row == ["'=1+1", "6,50", "2", "SOUTH", "-0,5", repr(expected).replace(".", ",")]


def test_unseen_and_missing_values_need_an_option(run_cli):
    fit = fit_tariff()
    fit.save("fit.json")
    Path("new.csv").write_text("km,zone,power\n1,North,9\n1,NA,4\n")
    command_line = "predict fit.json new.csv --no-offset"
    assert "line 3, column 'zone'" in run_cli(f"{command_line} --unseen reference", 2).stderr
    message = run_cli(f"{command_line} --drop-missing", 2).stderr
    assert "line 2, column 'power'" in message and "--unseen nearest" in message
    for policy, level in ("nearest", 10), ("reference", 4):
        result = run_cli(f"{command_line} --drop-missing --unseen {policy} --json")
        expected = fit.predict({"km": [1], "zone": ["North"], "power": [level]}, 0)
        assert result.record == {"prediction": expected.tolist(), "line": [2]}
        assert "replaced 1 unseen value" in result.stderr


def test_signal_is_predicted_at_new_dates_or_nodes(run_cli):
    Path("y.csv").write_text("day,town,y\n2024-01-01,a,1\n2024-01-03,b,2\n2024-01-05,c,3\n")
    Path("edges.csv").write_text("a,c\nc,b\n")
    Path("new.csv").write_text("town,day\nc,1/2/2024\na,1/13/2024\n")
    for options, expected in ("trend --positions day", [1.5, 7]), ("graph:edges.csv --labels town", [3, 1]):
        run_cli(f"solve y.csv --response y --signal --lam 0 -D {options} --save fit.json --force")
        assert run_cli("predict fit.json new.csv --json").record["prediction"] == pytest.approx(expected)


def test_fit_on_an_array_needs_its_columns_listed(run_cli):
    lf.ols([[0, 1], [1, 0], [2, 2]], [1, 10, 22]).solve().save("fit.json")
    Path("new.csv").write_text("id,b,a\n7,2,3\n")
    assert "--columns" in run_cli("predict fit.json new.csv", 2).stderr
    header, row = run_cli("predict fit.json new.csv --columns a,b").stdout.splitlines()
    assert header == "id,b,a,prediction" and float(row.split(",")[-1]) == pytest.approx(32)


def test_compare_agrees_with_python(run_cli):
    TABLE.to_csv("t.csv")
    options = "--response claims --columns km,zone --grid 3 --folds 3 --seed 1"
    record = run_cli(f"compare t.csv --objectives lasso,ols {options} --json -o ranking.csv").record
    columns = X[["km", "zone"]]
    models = {"lasso": lf.lasso(columns, TABLE.claims), "ols": lf.ols(columns, TABLE.claims)}
    expected = lf.compare(models, cv=3, grid=3, seed=1)
    assert record["names"] == list(expected.names) == [row[0] for row in read_rows("ranking.csv")[1:]]
    assert [row["error"] for row in record["table"]] == pytest.approx(expected.table()["error"])
    assert "two models" in run_cli(f"compare t.csv {options}", 2).stderr


def test_text_table_may_have_a_commented_header_and_end_in_a_level_named_average(run_cli):
    lf.ols({"rating": ["Good", "Average"]}, [1, 2]).solve().save("fit.json")
    Path("new.csv").write_text("# rating,name\nGood,a\nAverage,b\n")
    assert run_cli("predict fit.json new.csv --json").record["prediction"] == pytest.approx([1, 2])


@pytest.mark.parametrize("writer", ["csv", "parquet"])
def test_dates_match_the_levels_of_a_factor(run_cli, writer):
    days = pd.date_range("2024-01-01", periods=3)
    lf.ols({"day": pd.Categorical(days)}, [1, 2, 4]).solve().save("fit.json")
    getattr(pd.DataFrame({"day": days[::-1]}), f"to_{writer}")(f"t.{writer}", index=False)
    assert run_cli(f"predict fit.json t.{writer} --json").record["prediction"] == pytest.approx([4, 2, 1])


def test_levels_that_differ_only_in_spaces_are_refused(run_cli):
    lf.ols({"zone": ["a", "a ", "A"]}, [1, 2, 4]).solve().save("fit.json")
    Path("t.csv").write_text("zone\nA\n")
    assert run_cli("predict fit.json t.csv --json").record["prediction"] == pytest.approx([4])
    Path("t.csv").write_text("zone\nA\na \n")
    assert "line 3, column 'zone': 'a' matches each" in run_cli("predict fit.json t.csv", 2).stderr


def test_output_with_escaped_formulas_can_be_scored_again(run_cli):
    table = pd.DataFrame({"=zone": ["=A1", "-5 to 0"]})
    lf.ols(table, [1, 2]).solve().save("fit.json")
    table.to_csv("t.csv", index=False)
    run_cli("predict fit.json t.csv -o scored.csv")
    assert run_cli("predict fit.json scored.csv --json").record["prediction"] == pytest.approx([1, 2])


def test_standard_output_keeps_semicolons(run_cli):
    lf.ols({"x": [0, 1]}, [0, 1]).solve().save("fit.json")
    Path("t.csv").write_text("id;x\na;0,5\n")
    assert run_cli("predict fit.json t.csv").stdout.splitlines() == ["id;x;prediction", "a;0,5;0,5"]


@pytest.mark.parametrize("unseen", ["error", "reference"])
@pytest.mark.parametrize(("no", "yes"), [("False", "True"), ("FALSE", "TRUE")])
def test_a_boolean_column_matches_the_levels_that_a_table_gave_as_text(run_cli, no, yes, unseen):
    Path("garages.csv").write_text(f"garage,y\n{no},1\n{no},3\n{yes},6\n{yes},8\n")
    run_cli("solve garages.csv --response y --objective ols --save garages.json")
    new_rows = pd.DataFrame({"garage": [True, False]})
    assert lf.load_fit("garages.json").predict(new_rows, unseen=unseen) == pytest.approx([7, 2])
