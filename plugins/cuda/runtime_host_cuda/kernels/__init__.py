"""The Triton kernels. None takes a size that depends on the batch: each reads those from the feed's tables.

So a launch can be replayed for any batch that its grid covers, and one compiled kernel serves every batch.
"""
