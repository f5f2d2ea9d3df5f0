"""The step and the attacks in plain eager PyTorch, to read and to test the fast paths against.

Only argument validation and the model adapter are shared with the rest of the package. Losses,
random numbers, schedules, projections and rounding are implemented here a second time.
"""

from .attacks import attack
from .projection import step

__all__ = ["attack", "step"]
