"""Checking, encoding and scaling columns."""
