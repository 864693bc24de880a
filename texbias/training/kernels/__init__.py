"""Triton kernels, and their verification against plain torch."""
