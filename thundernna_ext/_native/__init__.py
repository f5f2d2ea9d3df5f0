"""The compiled kernels, and the private torch APIs that the package uses."""

from .loader import LOSSES, NORMS, has_kernels, kernels, register_operator, use_eager_kernels

__all__ = ["LOSSES", "NORMS", "has_kernels", "kernels", "register_operator", "use_eager_kernels"]
