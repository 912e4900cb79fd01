"""The tie rule for adjacent missing pixels agrees with that of a direct solve."""

import numpy as np
import pytest

import l1forms as lf
from l1forms.analysis.selection.grids import Grid
from l1forms.paths.batch import graph_gaps, signal
from l1forms.paths.grid import iter_grid_coefs

ROWS, COLUMNS = np.indices((10, 12))
MISSING_MASKS = {
    "columns": COLUMNS % 4 == 0,
    "random": np.random.default_rng(0).random(ROWS.shape) < 0.35,
    "block": (abs(ROWS - 4) < 3) & (abs(COLUMNS - 6) < 3),
}


def build_case(mask_name, terms):
    y = (ROWS + COLUMNS > 10) + 0.4 * np.random.default_rng(1).normal(size=ROWS.shape)
    model = lf.Model(None, y, terms, loss="rss/2", sample_weight=1.0 - MISSING_MASKS[mask_name])
    grid = Grid("lam", (np.array([0.4, 0.03]),) * len(terms))
    expected = [model.solve(lam=point.lam).optimum.coef for point in grid.points]
    return model.canonical.problem, grid.to_canonical(model.canonical), expected


@pytest.mark.parametrize("mask_name", MISSING_MASKS)
@pytest.mark.parametrize(
    "terms",
    [[lf.L1(lf.grid())], [lf.L1(lf.grid(), weights=1 + np.arange(218) % 3)], [lf.L1(), lf.L1(lf.grid())]],
    ids=["image", "weighted", "sparse"],
)
def test_adjacent_gaps_match_direct_solves(mask_name, terms):
    problem, points, expected = build_case(mask_name, terms)
    candidates = list(signal.solve_grid(problem, points))
    assert all(candidate.is_converged for candidate in candidates)
    np.testing.assert_allclose([candidate.coef for candidate in candidates], expected, atol=1e-10)


def test_unconverged_tie_rule_is_left_to_the_pipeline(monkeypatch):
    monkeypatch.setattr(graph_gaps, "MAX_STEPS", 1)
    problem, points, expected = build_case("random", [lf.L1(lf.grid())])
    assert not all(candidate.is_converged for candidate in signal.solve_grid(problem, points))
    np.testing.assert_allclose(list(iter_grid_coefs(problem, points, "auto")), expected, atol=1e-10)
