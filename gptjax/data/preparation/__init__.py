"""Tokenizes a source once, into the shards of a corpus."""
