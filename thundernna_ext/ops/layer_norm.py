"""Layer norm over the last dimension with float32 parameters, and its input gradient."""

from .._native import register_operator

layer_norm = register_operator("layer_norm")
layer_norm_backward = register_operator("layer_norm_backward")
