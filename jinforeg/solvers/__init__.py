"""Solvers for the objectives."""
