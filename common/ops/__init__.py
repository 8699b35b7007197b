"""Tuned operations, each beside the plain definition that it is tested against."""
