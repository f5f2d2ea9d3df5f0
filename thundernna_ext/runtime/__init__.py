"""Runs methods on engines.

The path of an image: `inputs` (validated) -> `call` (pooled) -> a strategy (`single_method` or a
suite) -> `stage` (slots) -> an executor (iterations) -> `verification`.
"""
