"""The analyses that reproduce the papers' tables and figures."""
