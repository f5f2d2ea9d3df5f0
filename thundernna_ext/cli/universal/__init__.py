"""`thundernna universal`: fit one perturbation to some of the images, and score it on the rest."""

from .command import run_universal

__all__ = ["run_universal"]
