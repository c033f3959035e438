"""A run's work directory."""
