"""Metrics that are computed from a model and images."""
