"""Where text lies, and how it is read."""
