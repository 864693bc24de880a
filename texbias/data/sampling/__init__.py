"""Selects the images of a dataset that a recipe trains and validates on."""
