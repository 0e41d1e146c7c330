"""The einquery client."""
