"""Read files and Hub data sets into labelled examples, and tokenize them."""
