"""Measurements of speed, memory and scale. The figures are in docs/."""
