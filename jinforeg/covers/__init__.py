"""Covers: which points each region holds, built once on the host."""
