"""From Hub data sets and users' files to labelled examples and their tokens."""
