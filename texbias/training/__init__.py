"""Trains one run on one device. This package imports neither Ray nor MLflow."""
