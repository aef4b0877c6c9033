"""Collectors for the host, one to a module."""
