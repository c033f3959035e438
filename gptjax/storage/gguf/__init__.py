"""Exports for llama.cpp: one GGUF file that holds the settings, the tokenizer and the weights."""
