"""Looks through all that a dataset holds, its columns and its files, for the samples that are most worth reading.

holders.py finds the columns, paths.py learns which files an entry stands for, entries.py and headers.py look at one
chunk of either, and run.py puts that together. None of it runs the user's code, but for the few reads of paths.py.
"""
