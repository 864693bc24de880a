"""Runs tasks on Ray. No other package imports Ray."""
