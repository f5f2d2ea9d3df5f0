"""One perturbation or patch for a whole data set.

The path of a sample: `settings` (validated) -> `stream` (shuffled and pooled) -> `fitting` (one
gradient, through `patch` for a patch) -> `optimizer` -> `UniversalPerturbation` -> `files`.
"""

from .api import fit_universal
from .perturbation import UniversalPerturbation

__all__ = ["UniversalPerturbation", "fit_universal"]
