"""Draws the figure of each analysis result."""
