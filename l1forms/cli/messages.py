"""Printing errors and notes to standard error, in the terms of the command line."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

import click

# The library's messages name Python arguments. Each pattern is replaced by the option of the same effect.
_OPTION_BY_PATTERN = {
    r"Make it a pandas\.Categorical with ordered=True or a polars\.Enum \(.*?\)": (
        "Give it with --order NAME=A,B,C, or --order NAME for numbers (in a problem file: [data.order])"
    ),
    r"a pandas\.Categorical or polars\.Enum": "a factor with --factor NAME or --order NAME",
    r"\bintercept=False\b": "--no-intercept",
    r"\bstandardize=True\b": "--standardize",
    r"\bX is None\b": "a signal has none",
    r"^cv(?= is | must )": "--folds",
    r"(?<=Give a smaller )cv\b": "--folds",
    r"^with_adaptive_weights\b": "--adaptive-weights",
    r"(?<=Add it with )interactions=.*\]": "--interaction A:B (in a problem file: model.interactions)",
    r"^n_jobs(?= is | must )": "--jobs",
    r"^l1_ratio(?= is | must )": "--l1-ratio",
    r"^gamma(?= is | must )": "--adaptive-weights",
    r"^interactions(?= )": "--interaction",
    r"^lam_min(?= is | must )|(?<=Pass )lam_min\b": "--lam-min",
    r"^(lam|radius|fraction|solver|loss|seed|grid|term|degree|radii|scoring)(?= is | must )": r"--\1",
    r"""\b(solver|loss|unseen|over|scoring)=["']([\w/]+)["']""": r"--\1 \2",
    r"\b(lam|radius|term)=(?=\d)": r"--\1 ",
    r"\b(lam|radius)=(?= )": r"--\1",
}


def replace_arguments(message: str) -> str:
    """Return `message` with options in place of Python arguments."""
    for pattern, option in _OPTION_BY_PATTERN.items():
        message = re.sub(pattern, option, message)
    return message


def print_error(message: str) -> None:
    """Print `message`, with options in place of Python arguments, and with control characters escaped."""
    from l1forms.utils.table import format_cell

    lines = f"Error: {replace_arguments(message)}".split("\n")
    click.echo("\n".join(map(format_cell, lines)), err=True)


class _NoteHandler(logging.Handler):
    """Prints each distinct note once, although `compare` reads a table once for each model."""

    def __init__(self) -> None:
        super().__init__()
        self._printed_notes: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        note = record.getMessage()
        if note not in self._printed_notes:
            self._printed_notes.add(note)
            click.echo(f"Note: {note}", err=True)


@contextmanager
def print_notes() -> Iterator[None]:
    """Print what the library logs while the block runs."""
    logger = logging.getLogger("l1forms")
    handler = _NoteHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
