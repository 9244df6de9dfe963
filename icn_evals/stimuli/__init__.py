"""Sentences, words and prompts."""
