"""Checkpoints, and the decoder that runs them."""
