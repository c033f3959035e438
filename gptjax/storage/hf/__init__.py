"""Models in the folders of transformers."""
