"""The papers' objectives, as pure functions."""
