"""Questions about a store, shared by the command and the notebooks. None of them changes it.

`audit.journal` has the Spark queries, `audit.plots` the pictures, `audit.sample` a store to try.
"""

from txstore.audit.groups import groups, lag
from txstore.audit.holds import status, transactions
from txstore.audit.layout import files, ranges, topics

__all__ = ["files", "groups", "lag", "ranges", "status", "topics", "transactions"]
