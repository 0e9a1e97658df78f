"""Accuracy, time and memory beside other libraries."""
