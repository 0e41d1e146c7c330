"""Tensor programs, and running them on a backend."""
