"""Devices, targets to compile for, and pmap."""
