"""Schemas, casts, statistics and the partitioner: Arrow, with no I/O."""
