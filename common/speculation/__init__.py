"""Guesses at a sequence's next tokens, on the host and in plain values."""
