"""Conditional models of the label given the features."""
