"""Text that is scaled to fit a matrix cell. Importing this module imports Matplotlib."""

from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text

MAX_FONT_POINTS, MIN_FONT_POINTS = 9, 4.5
DIGIT_WIDTH_RATIO = 0.64  # an upper bound on digit width / font size in common fonts
CELL_FILL_FRACTION = 0.85


class CellText(Text):
    """Sets its font size at draw time, when the cell size is known. It is not drawn below `MIN_FONT_POINTS`."""

    def __init__(self, column: int, row: int, text: str, color: str, max_length: int) -> None:
        """`max_length` is the length of the longest text in the matrix, so that all cells use one font size."""
        super().__init__(column, row, text, color=color, ha="center", va="center", in_layout=False)
        self._max_length = max_length

    def draw(self, renderer: RendererBase) -> None:
        corner, opposite_corner = self.get_transform().transform([(0, 0), (1, 1)])
        width, height = CELL_FILL_FRACTION * abs(opposite_corner - corner) / renderer.points_to_pixels(1)
        font_size = min(MAX_FONT_POINTS, height, width / (DIGIT_WIDTH_RATIO * self._max_length))
        if font_size >= MIN_FONT_POINTS:
            self.set_fontsize(font_size)
            super().draw(renderer)
        else:
            self.set_fontsize(1)
