"""The model's forward and backward passes, compiled for the CPU by Apache TVM."""

from .engine import TvmEngine

__all__ = ["TvmEngine"]
