"""Printable worksheets with answer keys."""

from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import chain
from random import Random
from string import Template
from typing import NamedTuple

from l1forms.errors import InputError
from l1forms.teach.answer_parser import SYMBOLS
from l1forms.teach.exercises import DEFAULT_KINDS, Exercise, Kind
from l1forms.teach.generators import SEED_LIMIT, exercise, validate_kind
from l1forms.teach.notation import (
    Block,
    Heading,
    HeadingLevel,
    Style,
    format_decimal,
    render_blocks,
    validate_style,
)
from l1forms.utils.hints import validate_type
from l1forms.utils.progress import show_progress
from l1forms.utils.validation import validate_integer

MAX_EXERCISES = 200
_LATEX_TEMPLATE = r"""\documentclass{article}
\usepackage{amsmath}
\usepackage[margin=25mm]{geometry}
\setlength{\parindent}{0pt}
\begin{document}

%s

\end{document}"""


class Worksheet(NamedTuple):
    """The result of `worksheet`.

    Attributes
    ----------
    sheet : str
        The questions.
    key : str
        The questions with their answers, the likely incorrect answers, and the worked solutions.

    Examples
    --------
    >>> lf.teach.worksheet(1).key.splitlines()[0]
    'Key to worksheet 0: the lasso in two forms'
    """

    sheet: str
    key: str


@show_progress("Writing the exercises", None)
def worksheet(
    count: int = 10, seed: int = 0, style: str = "text", *, kinds: str | Iterable[str] | None = None
) -> Worksheet:
    """Generate distinct exercises and their answer key.

    Parameters
    ----------
    count : int, default 10
        The number of exercises, from 1 to 200.
    seed : int, default 0
        The same seed gives the same exercises.
    style : {"text", "markdown", "latex", "html"}, default "text"
        The output format. "latex" and "html" give two complete documents. The HTML needs no network.
    kinds : str or iterable of str, optional
        The members of `KINDS` to cycle through. The default is the first eleven.

    Returns
    -------
    Worksheet

    Examples
    --------
    >>> sheet, key = lf.teach.worksheet(2, style="markdown")
    >>> sheet.count("## Exercise")
    2
    >>> lf.teach.worksheet(3, kinds="zero").sheet.count("P <= 0")
    3
    """
    count = validate_integer("count", count, 1)
    seed = validate_integer("seed", seed, 0)
    if count > MAX_EXERCISES:
        raise InputError(
            f"count must be at most {MAX_EXERCISES}; got {count:,}. Use several sheets with different seeds."
        )
    output_style = validate_style(style)
    selected_kinds = _validate_kinds(kinds)
    rng = Random(seed)
    tasks_by_question: dict[str, Exercise] = {}
    while len(tasks_by_question) < count:
        kind = selected_kinds[len(tasks_by_question) % len(selected_kinds)]
        task = exercise(rng.randrange(SEED_LIMIT), kind)
        tasks_by_question.setdefault(task.question, task)

    sheet: list[list[Block]] = []
    key: list[list[Block]] = []
    for number, task in enumerate(tasks_by_question.values(), 1):
        question = [Heading(f"Exercise {number}", HeadingLevel.EXERCISE), *task.blocks]
        sheet.append(question)
        key.append([*question, *_iter_key_blocks(task)])
    subject = f"{seed}: the lasso in two forms"
    return Worksheet(
        _render_file(f"Worksheet {subject}", sheet, output_style, body_class="sheet"),
        _render_file(f"Key to worksheet {subject}", key, output_style, body_class="key"),
    )


def _validate_kinds(kinds: str | Iterable[str] | None) -> Sequence[str]:
    if kinds is None:
        return DEFAULT_KINDS
    validate_type("kinds", kinds, Iterable, 'a kind or a list of kinds, such as ["edge", "corner"]')
    selected_kinds = [validate_kind(kind) for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    if not selected_kinds:
        raise InputError("kinds must contain at least one kind; got none. Pass None for the default kinds.")
    return selected_kinds


def _render_file(title: str, sections: list[list[Block]], style: Style, body_class: str) -> str:
    """Render a complete file. `body_class` selects the CSS rules of the HTML style."""
    if style is Style.HTML:
        template = Template((files(__package__) / "worksheet.html").read_text("utf-8"))
        body = "\n".join(f"<section>\n{render_blocks(blocks, style)}\n</section>" for blocks in sections)
        return template.substitute(title=title, body_class=body_class, sections=body)
    text = render_blocks([Heading(title, HeadingLevel.TITLE), *chain.from_iterable(sections)], style)
    if style is Style.LATEX:
        text = _LATEX_TEMPLATE % text
    return text + "\n"


def _iter_key_blocks(task: Exercise) -> Iterator[Block]:
    yield Heading("Key")
    yield f"${SYMBOLS[task.asked]} = {format_decimal(task.answer)}$."
    traps = ", ".join(f"${format_decimal(value)}$ ({trap})" for trap, value in task.traps.items())
    yield f"Wrong answers to expect: {traps}."
    blocks = task.solution().blocks
    if not task.solution_blocks and task.kind != Kind.INTERCEPT:
        # The first section of a worked solution repeats the question, unless it eliminates an intercept.
        heading_indices = [index for index, block in enumerate(blocks) if isinstance(block, Heading)]
        blocks = blocks[heading_indices[1] :]
    yield from blocks
