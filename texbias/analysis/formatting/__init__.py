"""Formats labels, numbers and tables as text."""
