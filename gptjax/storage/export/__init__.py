"""Exports: gptjax's own format, and how any is written whole or not at all."""
