"""What all the commands' pictures share. Import it late, since matplotlib takes a second."""

from pathlib import Path

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from tokenferry.errors import InvalidArgument


def check_target(path: Path) -> None:
    """Call it before a measurement, so that a bad path does not lose the result."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InvalidArgument(f"--plot must end in .png, .svg or .pdf, got {path.name}")
    if not path.parent.is_dir():
        raise InvalidArgument(f"--plot: there is no folder {path.parent}")


def titled(title: str, width: float, height: float, bold: bool = False) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(
        title, parse_math=False, fontsize=10 + bold, weight="bold" if bold else "normal"
    )
    return figure
