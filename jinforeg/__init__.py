"""Learning when labels are few or ambiguous."""
