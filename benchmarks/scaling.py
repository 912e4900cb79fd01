"""Find speed cliffs: the CPU time and peak memory of each public call, at n rows and at 10 n.

Each call runs in a forked process with a timeout in CPU time, so this script requires Linux or macOS. A call
is flagged if it fails, times out, or grows by more than MAX_GROWTH. The exit status is 1 if any is flagged.
"""

import argparse
import copy
import io
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import time
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stdout, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", POLARS_MAX_THREADS="1", MPLBACKEND="agg")

import numpy as np
import pandas as pd
import scipy.sparse as sp
from case import add_noise, draw_design
from scipy.optimize import LinearConstraint

import l1forms as lf

SIZE_FACTOR = 10
MAX_GROWTH = 15
# Growth is measured from at least these values, below which noise and fixed costs dominate.
MIN_SECONDS = 0.02
MIN_MEGABYTES = 0.5
LAM_FRACTION = 0.03  # of lam_max

type Call = Callable[[], object]
type Rng = np.random.Generator


@dataclass(frozen=True)
class Job:
    """`prepare(rng, row_count)` is untimed, and returns the call to measure."""

    name: str
    row_count: int
    prepare: Callable[[Rng, int], Call]


def draw_response(rng: Rng, effect: np.ndarray, loss: Any) -> np.ndarray:
    if loss == "poisson":
        return rng.poisson(np.exp(1 + 0.5 * (effect - effect.mean()) / effect.std()))
    return add_noise(rng, effect)


def draw_table(rng: Rng, row_count: int, loss: Any = None) -> tuple[pd.DataFrame, np.ndarray]:
    """Return two numeric columns in raw units and two factors, and a response."""
    ages = rng.integers(0, 20, row_count)
    regions = rng.integers(0, 8, row_count)
    X = pd.DataFrame(
        {
            "price": rng.lognormal(10, 1, row_count),
            "year": rng.integers(2000, 2020, row_count),
            "age": pd.Categorical.from_codes(ages, range(20), ordered=True),
            "region": pd.Categorical.from_codes(regions, list("abcdefgh")),
        }
    )
    return X, draw_response(rng, ages // 5 + (regions % 3 == 0) + 0.1 * X.year.to_numpy(), loss)


def draw_dense(rng: Rng, row_count: int, loss: Any = None) -> tuple[np.ndarray, np.ndarray]:
    X = draw_design(rng, row_count, 30)
    return X, draw_response(rng, X[:, :8] @ rng.standard_normal(8), loss)


def draw_signal(rng: Rng, row_count: int, loss: Any = None) -> tuple[None, np.ndarray]:
    positions = np.linspace(0, 1, row_count)
    return None, draw_response(rng, np.cos(4 * np.pi * positions) + (positions > 0.3), loss)


def build_table_model(rng: Rng, row_count: int, loss: Any = "rss/2n") -> lf.Model:
    D = lf.stack(lf.chain("age"), lf.all_pairs("region"))
    return lf.generalized_lasso(*draw_table(rng, row_count, loss), D, loss=loss)


def build_dense_model(rng: Rng, row_count: int, loss: Any = "rss/2n") -> lf.Model:
    return lf.lasso(*draw_dense(rng, row_count, loss), loss=loss)


def build_signal_model(rng: Rng, row_count: int, loss: Any = "rss/2n", D: Any = None) -> lf.Model:
    return lf.generalized_lasso(*draw_signal(rng, row_count, loss), D or lf.chain(), loss=loss)


def solve_model(model: lf.Model) -> lf.Fit:
    return model.solve(lam=LAM_FRACTION * model.lam_max())


def prepare_model_call(build_model: Callable, function: Callable, rng: Rng, row_count: int) -> Call:
    return partial(function, build_model(rng, row_count))


def prepare_solve(build_model: Callable, parameter: str, rng: Rng, row_count: int) -> Call:
    """Take lam or the radius from another copy of the model, so that the measured one has empty caches."""
    fit = solve_model(build_model(copy.deepcopy(rng), row_count))
    value = fit.lam if parameter == "lam" else fit.norm
    return partial(build_model(rng, row_count).solve, **{parameter: value})


def prepare_fit_call(build_model: Callable, function: Callable, rng: Rng, row_count: int) -> Call:
    return partial(function, solve_model(build_model(rng, row_count)))


def prepare_predict(build_model: Callable, draw_data: Callable, rng: Rng, row_count: int) -> Call:
    return partial(solve_model(build_model(rng, row_count)).predict, draw_data(rng, row_count)[0])


MODEL_CALLS = {
    "lam_max": lf.Model.lam_max,
    "radius_max": lf.Model.radius_max,
    "cross_validate": lambda model: repr(lf.cross_validate(model, grid=10)),
    "verify": lf.verify,
}
FIT_CALLS = {
    "repr, df, unique, lam_interval": lambda fit: (repr(fit), fit.df, fit.unique, fit.lam_interval),
    "merged, to_table": lambda fit: (repr(fit.merged()), fit.to_table()),
    "refit": lf.Fit.refit,
    "coef_ranges": lf.Fit.coef_ranges,
    "plot": lambda fit: lf.plot.save(fit.plot(), "fit.png"),
    "save, load_fit": lambda fit: (fit.save("fit.json"), lf.load_fit("fit.json")),
}
PATH_CALLS = {
    "path plot": lambda model: lf.plot.save(model.path().plot(), "path.png"),
    "explore": lf.explore,
    "compare": lambda model: repr(lf.compare({"first": model, "second": model}, grid=10)),
    "form, translate": lambda model: (str(model.form(lam=0.1)), repr(lf.translate(model, lam=0.1))),
}
DATA_KINDS = {
    "table": (build_table_model, draw_table, 2000),
    "dense": (build_dense_model, draw_dense, 500),
    "signal": (build_signal_model, None, 500),
}
LOSSES = {
    "squared": ("rss/2n", 1),
    "poisson": ("poisson", 1),
    "quantile": (lf.Quantile(0.7), 10),
}  # n divisor


def iter_model_jobs() -> Iterator[Job]:
    for kind, (build, draw_data, default_row_count) in DATA_KINDS.items():
        for loss_name, (loss, divisor) in LOSSES.items():
            build_model = partial(build, loss=loss)
            calls = {"build": lambda rng, row_count, build=build_model: partial(build, rng, row_count)}
            calls |= {
                f"solve by {name}": partial(prepare_solve, build_model, name) for name in ("lam", "radius")
            }
            model_calls = MODEL_CALLS | ({"path": lf.Model.path} if kind == "table" else {})
            fit_calls = dict(list(FIT_CALLS.items())[:1])
            if loss_name == "squared":
                model_calls |= PATH_CALLS
                fit_calls = FIT_CALLS
            calls |= {name: partial(prepare_model_call, build_model, f) for name, f in model_calls.items()}
            calls |= {name: partial(prepare_fit_call, build_model, f) for name, f in fit_calls.items()}
            if draw_data:
                calls["predict"] = partial(prepare_predict, build_model, draw_data)
            for name, prepare in calls.items():
                yield Job(f"{kind}, {loss_name}: {name}", default_row_count // divisor, prepare)


def prepare_sparse_ridge(parameters: dict[str, float], rng: Rng, row_count: int) -> Call:
    X = sp.random_array((row_count, 10 * row_count), density=3 / row_count, rng=rng, format="csr")
    y = add_noise(rng, X @ rng.standard_normal(X.shape[1]))
    return lambda: lf.ridge(X, y).solve(**parameters)


def prepare_constrained_ridge(rng: Rng, row_count: int) -> Call:
    X = draw_design(rng, row_count, row_count // 4)
    y = add_noise(rng, X @ np.linspace(-1, 1, X.shape[1]))
    monotone = LinearConstraint(lf.chain(X.shape[1]).matrix, lb=0)
    return lambda: lf.ridge(X, y, constraints=monotone).solve(radius=X.shape[1] / 10)


def prepare_two_terms(make_terms: Callable[[], list], lam: list[float], rng: Rng, row_count: int) -> Call:
    _, y = draw_signal(rng, row_count)
    return lambda: lf.Model(None, y, make_terms()).solve(lam=lam)


def build_shape_model(degree: int, order: int, rng: Rng, row_count: int) -> lf.Model:
    """Return a trend of this `degree` whose differences of this `order` are non-negative."""
    A = lf.trend(row_count, order - 1).matrix if order else sp.eye_array(row_count)
    _, y = draw_signal(rng, row_count)
    y += np.linspace(0, 1, row_count) ** 3
    return lf.generalized_lasso(None, y, lf.trend(degree=degree), constraints=LinearConstraint(A, lb=0))


def build_gap_model(rng: Rng, row_count: int) -> lf.Model:
    _, y = draw_signal(rng, row_count)
    return lf.generalized_lasso(None, y, lf.trend(), sample_weight=1.0 * (rng.random(row_count) > 0.1))


def iter_trend_jobs() -> Iterator[Job]:
    builders = {
        "non-negative trend": partial(build_shape_model, 1, 0),
        "monotone cubic trend": partial(build_shape_model, 3, 1),
        "convex quadratic trend": partial(build_shape_model, 2, 2),
        "quantile trend": partial(build_signal_model, loss=lf.Quantile(0.7), D=lf.trend()),
        "trend with gaps": build_gap_model,
    }
    for kind, build_model in builders.items():
        for name in "lam", "radius":
            yield Job(f"{kind}: solve by {name}", 2000, partial(prepare_solve, build_model, name))
        for name in "lam_max", "radius_max":
            yield Job(f"{kind}: {name}", 2000, partial(prepare_model_call, build_model, MODEL_CALLS[name]))


def prepare_audit(draw_data: Callable, rng: Rng, row_count: int) -> Call:
    X, y = draw_data(rng, row_count)
    fit = solve_model(lf.lasso(X, y, standardize=True))
    return lambda: repr(lf.audit(X, y, fit.coef, lam=fit.lam))


def prepare_builder(build_matrix: Callable[[Rng, int], Any], rng: Rng, row_count: int) -> Call:
    return lambda: build_matrix(rng, row_count).matrix


def prepare_command(arguments: str, rng: Rng, row_count: int) -> Call:
    from l1forms.cli import main

    X, y = draw_table(rng, row_count)
    X.assign(y=y).to_csv("table.csv", index=False)

    def run_command(arguments: str) -> None:
        with redirect_stdout(io.StringIO()):
            main(arguments.split(), standalone_mode=False)

    if "fit.json" in arguments:
        run_command("solve table.csv --response y --standardize --lam 0.01 --save fit.json")
    return partial(run_command, arguments)


def iter_other_jobs() -> Iterator[Job]:
    yield Job("sparse wide ridge: solve by lam", 300, partial(prepare_sparse_ridge, {"lam": 1.0}))
    yield Job("sparse wide ridge: solve by radius", 300, partial(prepare_sparse_ridge, {"radius": 100.0}))
    yield Job("monotone ridge: solve by radius", 200, prepare_constrained_ridge)
    signal_terms = {
        "chain and stiff smoothing": (
            lambda: [lf.L1(lf.chain()), lf.SquaredL2(lf.trend(degree=2))],
            [1e-4, 1e9],
        ),
        "chain and trend": (lambda: [lf.L1(lf.chain()), lf.L1(lf.trend())], [1e-3, 1e-2]),
        "trend": (lambda: [lf.L1(lf.trend())], [0.1]),
        "cyclic trend": (lambda: [lf.L1(lf.trend(cyclic=True))], [0.1]),
        "cyclic smoothing": (lambda: [lf.SquaredL2(lf.trend(cyclic=True))], [1e4]),
    }
    for name, (make_terms, lam) in signal_terms.items():
        yield Job(f"signal, {name}: solve by lam", 3000, partial(prepare_two_terms, make_terms, lam))
    yield from iter_trend_jobs()
    yield Job("table: audit", 2000, partial(prepare_audit, draw_table))
    yield Job("dense: audit", 500, partial(prepare_audit, draw_dense))
    builders = {
        "trend": lambda rng, n: lf.trend(n, 2, positions=np.cumsum(rng.uniform(1, 2, n))),
        "grid": lambda _, n: lf.grid((n // 100, 100)),
        "graph": lambda rng, n: lf.graph(np.c_[np.arange(1, n), rng.integers(0, np.arange(1, n))], n),
        "kron": lambda _, n: lf.kron(lf.chain(n // 100), lf.trend(100)),
        "stack": lambda _, n: lf.stack(lf.chain(n), lf.trend(n)),
    }
    for name, build_matrix in builders.items():
        yield Job(f"builder: {name}", 10_000, partial(prepare_builder, build_matrix))
    for command in ("solve --lam 0.01", "path", "cv", "verify", "explore"):
        arguments = f"{command} table.csv --response y --standardize"
        yield Job(f"command: {command}", 2000, partial(prepare_command, arguments))
    yield Job("command: predict", 2000, partial(prepare_command, "predict fit.json table.csv"))


def measure_seconds(call: Call) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def measure_megabytes(call: Call) -> float:
    tracemalloc.start()
    call()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak_bytes / 1e6


def send_measurements(job: Job, options: argparse.Namespace, connection: Connection) -> None:
    """Send the seconds and then the megabytes, each at both sizes. SIGPROF ends a call that times out."""
    row_count = round(options.scale * job.row_count)

    def run_call(measure: Callable[[Call], float], size_factor: int, timeout: float) -> float:
        with chdir(tempfile.mkdtemp(dir=Path.cwd())):
            signal.setitimer(signal.ITIMER_PROF, timeout)
            call = job.prepare(np.random.default_rng(options.seed), size_factor * row_count)
            signal.setitimer(signal.ITIMER_PROF, timeout)
            return measure(call)

    try:
        run_call(measure_seconds, 1, 2 * options.timeout)  # imports modules and loads compiled code
        for size_factor in (1, SIZE_FACTOR):
            connection.send(run_call(measure_seconds, size_factor, options.timeout))
        for size_factor in () if options.skip_memory else (1, SIZE_FACTOR):
            connection.send(run_call(measure_megabytes, size_factor, 5 * options.timeout))
    except Exception as error:
        connection.send(f"{type(error).__name__}: {str(error)[:100]}")


def report_job(job: Job, options: argparse.Namespace) -> bool:
    """Print the job's row of the table, and return whether it is flagged."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=send_measurements, args=(job, options, sender))
    process.start()
    sender.close()
    messages = []
    with suppress(EOFError):
        while True:
            messages.append(receiver.recv())
    process.join()
    flags = [message for message in messages if isinstance(message, str)]
    if process.exitcode:
        flags.append("timeout" if process.exitcode == -signal.SIGPROF else f"exit status {process.exitcode}")
    values = [message for message in messages if isinstance(message, float)]
    values += [np.nan] * (4 - len(values))
    for name, minimum, (small, large) in (
        ("time", MIN_SECONDS, values[:2]),
        ("memory", MIN_MEGABYTES, values[2:]),
    ):
        if large > MAX_GROWTH * max(small, minimum):
            flags.append(f"{name} grows {large / small:.0f}x")
    cells = "".join(f"{value:10.3f}" for value in values)
    print(f"{job.name:52}{round(options.scale * job.row_count):7}{cells}  {'; '.join(flags)}", flush=True)
    return bool(flags)


def load_solvers() -> None:
    """Import the modules and compiled code that most jobs use, for the forked processes to inherit."""
    import matplotlib.pyplot  # noqa: F401

    rng = np.random.default_rng(0)
    for build_model, _, row_count in DATA_KINDS.values():
        model = build_model(rng, row_count)
        model.solve(fraction=0.5, solver="native")
        lf.cross_validate(model, grid=3)
        solve_model(build_model(rng, row_count, "poisson"))
    lf.cross_validate(lf.lasso(*draw_table(rng, 2000), standardize=True))
    solve_model(build_dense_model(rng, 50, lf.Quantile()))
    build_signal_model(rng, 500, D=lf.trend()).solve(lam=0.1, solver="native")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression that selects jobs by name"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0, help="a multiplier of every n")
    parser.add_argument("--timeout", type=float, default=3.0, help="in CPU seconds, for one call")
    parser.add_argument("--skip-memory", action="store_true")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    load_solvers()
    jobs = [job for job in (*iter_model_jobs(), *iter_other_jobs()) if re.search(options.pattern, job.name)]
    print(f"{'job':52}{'n':>7}{'s at n':>10}{'s at 10n':>10}{'MB at n':>10}{'MB at 10n':>10}", flush=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        flagged_count = sum(report_job(job, options) for job in jobs)
    print(f"{flagged_count} of {len(jobs)} jobs flagged")
    return int(flagged_count > 0)


if __name__ == "__main__":
    sys.exit(main())
