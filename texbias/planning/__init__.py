"""Converts recipes to validated jobs, and determines the work that each requires."""
