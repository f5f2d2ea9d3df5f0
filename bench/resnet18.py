"""`--model bench/resnet18.py:create_model`: the shared ResNet-18, which also loads offline."""

from tests.assets import load_resnet18 as create_model

__all__ = ["create_model"]
