"""Tasks behind the Makefile."""
