"""Szummer and Jaakkola's convex problems: their solvers, gradients and continuum limit."""
