"""The compiled operators: each module has a wrapper, a fake kernel and an eager equivalent."""

from .step import step

__all__ = ["step"]
