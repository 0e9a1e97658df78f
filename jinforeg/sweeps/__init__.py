"""Grids of convex solves, on one device or many."""
