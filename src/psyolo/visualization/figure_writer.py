"""Saving of Matplotlib figures, each with a JSON file of the plotted data. Plots also come as PDF."""

import io
import json
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from psyolo.utils.file_io import (
    check_output_paths,
    match_file_start,
    replace_surrogates,
    write_atomic,
    write_json,
)

MAX_LEGEND_ENTRIES, DPI = 20, 110
_CJK_FONTS = {"Noto Sans CJK SC", "Noto Sans CJK JP", "WenQuanYi Zen Hei", "Microsoft YaHei", "PingFang SC"}
_STYLE: Any = {
    "font.family": ["DejaVu Sans", *sorted(_CJK_FONTS & set(font_manager.get_font_names()))],
    "text.parse_math": False,  # dollar signs in class and run names are literal
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # an automatic position measures every tick label on each draw
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers reject the default, Type 3 fonts
}
_JPEG_OPTIONS: Any = {"pil_kwargs": {"quality": 88, "subsampling": 0}}
_PDF_METADATA: Any = {"Creator": "psyolo", "CreationDate": None}
# The start of a figure's JSON file: its caption, then the first data key of one of the kinds of figure.
_FIGURE_DATA_PATTERN = rb'\{\n  "caption": "[^\n]*",\n  "(runs|recall|classes|sides|models|by_class)": '
_PALETTE = matplotlib.color_sequences["tab20"]


@dataclass
class FigureContent:
    """An open figure, its subplots in row-major order, and the data for its JSON file."""

    figure: Figure
    axes: list[Axes]
    data: dict[str, Any] = field(default_factory=dict)

    def add_legend(self, handles: Sequence[Any], labels: Sequence[str]) -> None:
        """Add a legend of the first MAX_LEGEND_ENTRIES entries to the right of the subplots."""
        wrapped = [textwrap.fill(replace_surrogates(label), 28) for label in labels[:MAX_LEGEND_ENTRIES]]
        self.figure.legend(handles[:MAX_LEGEND_ENTRIES], wrapped, loc="outside right center")


@dataclass
class FigureWriter:
    """Writes figures to `directory`, and records the caption of each written path in `captions`."""

    directory: Path
    captions: dict[Path, str] = field(default_factory=dict)
    _model_indices: dict[str, int] = field(default_factory=dict, init=False)

    def get_model_color(self, name: str) -> Any:
        """Return the RGB color of model `name` in all figures: tab20's saturated, then light colors."""
        index = self._model_indices.setdefault(name, len(self._model_indices))
        return _PALETTE[2 * index % 20 + index // 10 % 2]

    @contextmanager
    def open_figure(
        self,
        file_name: str,
        caption: str,
        axes_count: int = 1,
        column_count: int = 3,
        axes_size: tuple[float, float] = (4, 3.2),
    ) -> Iterator[FigureContent]:
        """Yield a figure with `axes_count` subplots, and save it and its data on exit.

        `file_name` ends in .jpg for a grid of images, or in .png for a plot, which is also saved as a PDF
        without its caption. `axes_size` is the width and height of one subplot in inches.
        Raises UserError instead of overwriting a file that no FigureWriter wrote.
        """
        path = self.directory / file_name
        data_path, pdf_path = path.with_suffix(".json"), path.with_suffix(".pdf")
        is_plot = path.suffix == ".png"
        check_output_paths([], [data_path, path], lambda _: _is_figure_data(data_path))
        check_output_paths([], [pdf_path] if is_plot else [], _is_figure_pdf)
        column_count = min(column_count, axes_count)
        row_count = math.ceil(axes_count / column_count)
        figure_size = (column_count * axes_size[0] + 1.6, row_count * axes_size[1] + 0.3)
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure(figure_size, dpi=DPI, layout="constrained")
            axes = [figure.add_subplot(row_count, column_count, index + 1) for index in range(axes_count)]
            # Matplotlib's wrap=True parses dollar signs as math, whatever text.parse_math says.
            title = figure.suptitle(
                textwrap.fill(replace_surrogates(caption), int(11 * figure.get_figwidth()))
            )
            yield (content := FigureContent(figure, axes))
            # With a layout engine, `savefig` would draw the figure twice for each file.
            FigureCanvasAgg(figure)
            ConstrainedLayoutEngine().execute(figure)
            figure.set_layout_engine(None)
            buffers = {path: io.BytesIO()}
            figure.savefig(buffers[path], format=path.suffix[1:], **{} if is_plot else _JPEG_OPTIONS)
            if is_plot:
                title.set_visible(False)
                buffers[pdf_path] = buffer = io.BytesIO()
                bounds = figure.get_tightbbox().padded(0.05)
                figure.savefig(buffer, format="pdf", bbox_inches=bounds, metadata=_PDF_METADATA)
        write_json(data_path, {"caption": caption, **_convert_to_json(content.data)})
        for output_path, buffer in buffers.items():
            write_atomic(output_path, buffer.getvalue(), durable=False)
        self.captions[path] = caption

    def remove_stale_figures(self) -> None:
        """Delete the figures in the directory that this writer did not write. Other files stay."""
        current_paths = {path.with_suffix(".json") for path in self.captions}
        for data_path in filter(_is_figure_data, set(self.directory.glob("*.json")) - current_paths):
            for suffix in (".png", ".jpg", ".json"):
                data_path.with_suffix(suffix).unlink(missing_ok=True)
            if _is_figure_pdf(pdf_path := data_path.with_suffix(".pdf")):
                pdf_path.unlink()


def _is_figure_pdf(path: Path) -> bool:
    return path.is_file() and b"/Creator (psyolo)" in path.read_bytes()


def _is_figure_data(path: Path) -> bool:
    return match_file_start(path, _FIGURE_DATA_PATTERN)


def _convert_to_json(data: dict[str, Any]) -> dict[str, Any]:
    """Convert arrays to lists and non-finite floats to None, and round floats to six decimals."""
    text = json.dumps(data, default=lambda array: array.tolist())
    return json.loads(text, parse_float=lambda number: round(float(number), 6), parse_constant=lambda _: None)
