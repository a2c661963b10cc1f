"""Merges the ranks of a job into one wait graph, and tells what it shows.

`records` reads what `hangsafe.collectives` wrote, `matching` adds the edges between ranks, and `story` and `telling`
turn a verdict on that graph into words.
"""
