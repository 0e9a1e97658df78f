"""The papers' figures and tables."""
