"""`evaluate` and `diff` for object detectors.

The path of an image: `annotations` (listed, with its boxes) -> `geometry` (fitted to the input) ->
`batches` (attacked by the `job`'s evaluator, then checkpointed) -> `results` -> `report`.
"""
