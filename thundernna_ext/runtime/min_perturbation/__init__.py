"""The search for each sample's smallest perturbation: `strategy` ranks the target classes, runs
a descent toward the nearest ones, and confirms their points with `line_search`."""

from .strategy import MinPerturbationStrategy

__all__ = ["MinPerturbationStrategy"]
