"""The einsum front end."""
