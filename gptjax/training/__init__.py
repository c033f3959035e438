"""The objective, the optimizers and the train step: pure functions, which touch no file."""
