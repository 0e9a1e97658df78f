"""Jin and Ghahramani's models for candidate label sets."""
