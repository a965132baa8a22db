"""Kernels of the classifiers' solvers."""
