"""Fitting: the loop, the step, evaluation, optimisers and the memory plan."""
