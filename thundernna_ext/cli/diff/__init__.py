"""`thundernna diff`: a paired comparison of two finished runs on the same images."""

from .command import run_diff

__all__ = ["run_diff"]
