"""Sweeps, held-out selection and calibration."""
