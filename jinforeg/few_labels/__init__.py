"""Classifying a cover from few labels: link, propagate, estimate the shares, sharpen."""
