"""Held-out folds, and what they decide: weights over members, calibration, diagnostics."""
