import pytest

from tests import detectors


@pytest.fixture
def cells():
    """Images of two sizes. Their objects lie 0.02, 0.2 and 0.03 above the threshold."""
    pairs = [
        detectors.draw_cells(16, 24, (0, 1, 0, 0.52), (1, 2, 1, 0.7)),
        detectors.draw_cells(24, 16, (2, 0, 2, 0.53)),
        detectors.draw_cells(16, 24),
    ]
    return detectors.CellDetector(), *map(list, zip(*pairs, strict=True))
