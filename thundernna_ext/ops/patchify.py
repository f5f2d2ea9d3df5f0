"""Normalizes, pads, casts and applies space-to-depth to [N, C, H, W] in one pass."""

from .._native import register_operator

patchify = register_operator("patchify")
patchify_backward = register_operator("patchify_backward")
