"""Spread runs over a Ray cluster whose machines need not share a disk with this one."""
