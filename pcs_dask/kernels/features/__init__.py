"""Kernels of the image features."""
