"""Looks into one run from outside: how it stands, and what a step trained on. It writes nothing there."""
