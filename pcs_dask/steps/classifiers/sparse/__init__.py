"""Solvers for SRC and SSPIC."""
