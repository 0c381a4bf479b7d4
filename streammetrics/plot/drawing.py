"""Shared plot helpers: axes, legends, and escaping of user-supplied names."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from streammetrics.results.report import format_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def prepare_axes(ax: Axes | None, figure_size: tuple[float, float], **settings: Any) -> Axes:
    """Apply `settings` to `ax`, or if it is None, to the axes of a new figure of `figure_size` inches."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=figure_size, layout="compressed")[1]
    ax.set(**settings)
    return ax


def format_legend_label(model_name: str | None, text: str) -> str:
    """Return a line's label, escaped so that any legend shows it literally, even one that the user draws later."""
    label = text if model_name is None else f"{format_name(model_name)}: {text}"
    # Matplotlib typesets what lies between dollar signs, and hides a label that starts with an underscore.
    label = label.replace("$", r"\$")
    return f" {label}" if label.startswith("_") else label


def draw_legend(ax: Axes, **legend_options: Any) -> None:
    """Draw a legend of every labeled artist on `ax`, so that earlier models keep their entries."""
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(fontsize="small", **legend_options).get_texts():
            text.set(usetex=False, parse_math=True)  # Parsing unescapes the dollar signs.
