"""The machinery around the train step: its layout on devices, the loop, and the tasks that hang on the loop."""
