"""One colour-blind-safe style for every figure, and a figure's export to PNG and PDF."""

import io
import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib as mpl
import numpy as np
import seaborn as sns
from IPython.display import HTML, Image, display
from matplotlib.collections import Collection, PathCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.rcsetup import cycler
from matplotlib.spines import Spine
from matplotlib.text import Text
from PIL import Image as Pillow

from stt_lib.report.prose import format_downloads, shorten_label
from stt_lib.support.files import export_folder, make_export_link, write_atomically
from stt_lib.types import escape_surrogates

PALETTE = sns.color_palette("colorblind")
BLUE, ORANGE, GREEN = PALETTE[:3]
GREY = "0.45"
WIDTH = 5.2  # inches: a chart of this width is still legible on a phone
_PDF_WIDTH, _PDF_MAX_HEIGHT = 3.15, 7.0  # inches: one column of a two-column article, less a caption
_RC_PARAMS = {
    **sns.axes_style("whitegrid"),
    **sns.plotting_context("paper", font_scale=1.12),
    "axes.prop_cycle": cycler(color=PALETTE),
    "font.sans-serif": ["DejaVu Sans"],
    "grid.color": "0.92",
    # A legend's spacing does not shrink with the figure, so it starts small.
    "legend.columnspacing": 0.8,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.4,
    "legend.labelspacing": 0.25,
    "pdf.fonttype": 42,  # TrueType: publishers reject the default, Type 3
    "text.parse_math": False,  # dollar signs are literal
}


class ExportedImage(Image):
    """An image that is displayed with a link to its PDF file."""

    pdf_url: str

    def _ipython_display_(self) -> None:
        image = Image(self.data, format=self.format, width=self.width, alt=self.alt)
        display(image, HTML(format_downloads({"PDF": self.pdf_url})))


@contextmanager
def create_figure(width: float, height: float) -> Iterator[Figure]:
    """A figure in inches, under this style. It bypasses pyplot, so the user's style and open figures are unaffected."""
    with mpl.rc_context(_RC_PARAMS), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        warnings.filterwarnings("ignore", category=mpl.MatplotlibDeprecationWarning)  # raised inside seaborn
        yield Figure(figsize=(width, height), layout="constrained")


def render_figure(figure: Figure, alt: str, name: str = "", *, title: str = "", has_photos: bool = False) -> Image:
    """Render `figure` for a notebook, within the block of `create_figure`: as JPEG if it `has_photos`, or else as PNG.

    With a `name`, also export NAME.pdf at the width of a paper's column, and NAME.png unless it `has_photos`.
    """
    heading = figure.suptitle(textwrap.fill(shorten_label(title), 72), fontsize=8.5, color="0.3") if title else None
    bitmap, encoded, file_format = io.BytesIO(), io.BytesIO(), "jpeg" if has_photos else "png"
    figure.savefig(bitmap, format="png", dpi=170, pil_kwargs={"compress_level": 0})
    pixels = Pillow.open(bitmap).convert("RGB")
    pixels = pixels if has_photos else pixels.quantize(method=Pillow.Quantize.MAXCOVERAGE)  # keeps results/ small
    pixels.save(encoded, file_format, quality=80, optimize=True)
    image_class = ExportedImage if name else Image
    image = image_class(encoded.getvalue(), format=file_format, width=round(figure.get_figwidth() * 115), alt=alt)
    if isinstance(image, ExportedImage):
        image.pdf_url = make_export_link(f"{name}.pdf")
        if not has_photos:
            with write_atomically(export_folder() / f"{name}.png") as temporary_path:
                temporary_path.write_bytes(encoded.getvalue())
        if heading:
            heading.remove()  # in a paper, the caption replaces it
        _shrink_to_column(figure)
        metadata = {"Title": escape_surrogates(title or alt), "CreationDate": None}
        with write_atomically(export_folder() / f"{name}.pdf") as temporary_path:
            figure.savefig(temporary_path, format="pdf", dpi=300, metadata=metadata)
    return image


def _shrink_to_column(figure: Figure) -> None:
    """Text shrinks 10% less than the rest, so that it stays legible in print."""
    scale = _PDF_WIDTH / figure.get_figwidth()
    figure.set_size_inches(_PDF_WIDTH, min(scale * figure.get_figheight(), _PDF_MAX_HEIGHT))
    for artist in set(figure.findobj()):
        if isinstance(artist, Text):
            artist.set_fontsize(float(artist.get_fontsize()) * scale * 1.1)
        elif isinstance(artist, Line2D):
            artist.set(linewidth=artist.get_linewidth() * scale, markersize=artist.get_markersize() * scale)
        elif isinstance(artist, Collection | Spine):
            artist.set(linewidth=np.multiply(artist.get_linewidth(), scale))
        if isinstance(artist, PathCollection):
            artist.set_sizes(artist.get_sizes() * scale**2)
    for ax in figure.axes:  # the label size also determines the number of ticks
        ax.tick_params(length=0, labelsize=ax.xaxis.majorTicks[0].label1.get_fontsize())
