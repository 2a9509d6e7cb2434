"""Runs what any function computes from a head in chunks, by editing the graph that it has built."""
