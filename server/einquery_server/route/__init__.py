"""Decides what of a request runs on kernels, and runs that part."""
