"""Attacks made of several methods, each run on the samples that the earlier ones left."""

from .autoattack import AutoAttack
from .cascade import Cascade, Screen

__all__ = ["AutoAttack", "Cascade", "Screen"]
