"""Inspect tasks that ask whether a language model can read or control its own activations."""
