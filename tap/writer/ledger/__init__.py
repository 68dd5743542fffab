"""The cache ledger: who wrote each KV cache row and recurrent state, and whether it still has the same hash.

`capture.cache_reader` has the device hash rows, and the ledger compares the hashes. Each keeps its own copy of the
block tables, and `BlockTableUpdates` keep the two equal.
"""
