"""Load and run networks, and the adapter and heads that train on them."""
