"""Colors, axes, legends and file output shared by all plots. Matplotlib's global settings are not changed."""

from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from l1forms.errors import InputError
from l1forms.utils.filesystem import write_atomically
from l1forms.utils.hints import import_optional, validate_type
from l1forms.utils.progress import show_progress

if TYPE_CHECKING:
    import matplotlib.axes
    import matplotlib.figure

# A `type` alias is evaluated lazily, so signatures can use these without importing Matplotlib.
type Axes = matplotlib.axes.Axes
type Figure = matplotlib.figure.Figure

# The color-blind-safe palette of Okabe and Ito, without yellow, which has low contrast on white.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
BLUE = COLORS[0]
RED = COLORS[1]
GRAY = "#666666"
LIGHT_GRAY = "#BBBBBB"
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # for text with user-supplied names
DEFAULT_FIGURE_SIZE = (6.0, 4.0)  # inches


def create_subplots(row_count: int, column_count: int, size: tuple[float, float]) -> Any:
    """Create a figure of `size` inches, and return its Axes or its array of Axes."""
    pyplot = import_optional("matplotlib.pyplot", "plot")
    _, axes = pyplot.subplots(row_count, column_count, figsize=size, layout="constrained")
    return axes


def prevent_duplicate_display(figure: Any) -> None:
    """Close `figure` after Jupyter displays it as a cell's value.

    Otherwise the inline backend displays it a second time, with all other open figures.
    """
    if "inline" in import_optional("matplotlib", "plot").get_backend():
        figure._ipython_display_ = partial(_display_and_close, figure)


def finish_figure(ax: Axes, *, is_new: bool) -> Figure:
    """Return the figure of `ax`. A figure that the caller created, `is_new`, displays once in Jupyter."""
    figure: Any = ax.get_figure(root=True)
    if is_new:
        prevent_duplicate_display(figure)
    return figure


def _display_and_close(figure: Any) -> None:
    from IPython.display import display

    del figure._ipython_display_
    display(figure)
    import_optional("matplotlib.pyplot", "plot").close(figure)


def prepare_axes(ax: Axes | None, xlabel: str = "", ylabel: str = "") -> Axes:
    """Label and style `ax`, or a new Axes if it is None, and return it."""
    if ax is None:
        ax = create_subplots(1, 1, DEFAULT_FIGURE_SIZE)
    axes_type = import_optional("matplotlib.axes", "plot").Axes
    validate_type("ax", ax, axes_type, "one Matplotlib Axes, or None")
    ax.set_xlabel(xlabel, **LITERAL_TEXT)
    ax.set_ylabel(ylabel, **LITERAL_TEXT)
    ax.spines[["top", "right"]].set_visible(False)
    for axis in ax.xaxis, ax.yaxis:
        formatter = axis.get_major_formatter()
        if hasattr(formatter, "set_powerlimits"):
            formatter.set_powerlimits((-3, 5))
    return ax


def add_color_bar(ax: Axes, colored_artist: Any, label: str) -> None:
    ax.figure.colorbar(colored_artist, cax=ax.inset_axes((1.03, 0, 0.025, 1)), label=label)


def add_legend(ax: Axes, location: Any, **options: Any) -> None:
    ax.legend(loc=location, fontsize="small", framealpha=0.85, edgecolor="none", **options)


def add_legend_below(ax: Axes) -> None:
    """Add the legend under the x label, for a plot that has no empty corner."""
    transforms = import_optional("matplotlib.transforms", "plot")
    add_legend(
        ax,
        "upper center",
        ncols=2,
        borderaxespad=0,
        columnspacing=1.2,
        bbox_to_anchor=(0.5, 0),
        bbox_transform=transforms.offset_copy(ax.transAxes, ax.figure, y=-34, units="points"),
    )


def draw_fit_marker(ax: Axes, x: float, y: float, label: str) -> None:
    ax.plot(
        x, y, "o", color="black", markeredgecolor="white", markersize=8, zorder=5, label=label, clip_on=False
    )


@show_progress("Saving the figure", None)
def save(picture: Figure | Axes, file: str | PathLike[str]) -> None:
    """Write a figure to a file, and close the figure.

    Parameters
    ----------
    picture : matplotlib.figure.Figure or matplotlib.axes.Axes
        The figure, or one of its Axes.
    file : str or path-like
        The output file, which is replaced if it exists. Its suffix selects the format.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     file = pathlib.Path(directory, "path.svg")
    ...     lf.plot.save(lf.plot.coefficients(lf.lasso(None, [4, 2])), file)
    ...     file.exists()
    True
    """
    figure: Any = picture.figure
    output_path = Path(file)
    try:
        if output_path.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
            raise InputError(f"The suffix of {output_path} is not an image format. Use .png, .svg or .pdf.")
        with write_atomically(output_path) as temporary_path:
            figure.savefig(temporary_path, dpi=150, bbox_inches="tight")
    finally:
        import_optional("matplotlib.pyplot", "plot").close(figure)
