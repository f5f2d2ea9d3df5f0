"""Runs methods on engines.

The path of an image: `inputs` (validated) -> `call` (pooled) -> a suite or `rounds` (restarts and
targets) -> `stage` -> `scheduler` (slots) -> an executor (iterations) -> `verification`.
"""
