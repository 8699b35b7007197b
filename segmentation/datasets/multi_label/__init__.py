"""Classes that may overlap. Each has a layer of the mask, from a file of its own or from its shapes.

`values` give each label, of a shape or of a folder, a number: its class counted from 1, 0 for the background, or
VOID for what is ignored in every class.
"""
