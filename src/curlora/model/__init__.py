"""Load a model; pack, train and score batches; measure perplexity."""
