"""Metrics, intervals and findings, all derived from the records."""
