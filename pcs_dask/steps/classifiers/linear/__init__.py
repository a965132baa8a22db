"""Solvers for one-vs-all linear SVMs."""
