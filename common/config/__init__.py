"""Declaring fields, loading recipes, naming pieces with `use`, and comparing configs."""
