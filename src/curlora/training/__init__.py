"""Fit one stage: batches, the optimizer loop, and CUDA graphs."""
