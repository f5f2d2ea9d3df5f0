"""Typed state, threat models, objectives, the loss oracle and the input codec."""
