"""The protocol loop, resuming, and the execution of an experiment's runs."""
