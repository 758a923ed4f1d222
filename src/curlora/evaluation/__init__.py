"""Measure a model: task scores, perplexity, and drift from its base."""
