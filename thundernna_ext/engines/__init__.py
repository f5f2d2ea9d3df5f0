"""Engines compute a model's output and its input gradient. They know nothing of attacks."""
