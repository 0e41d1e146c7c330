"""Rows and arrays on their way into tables."""
