"""scikit-learn estimators: convert, call, store."""
