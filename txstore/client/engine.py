"""What the client needs from an engine that computes on other machines, such as Spark."""

from collections.abc import Sequence
from typing import Any, Protocol

import pyarrow as pa

from txstore.protocol.planner import Plan
from txstore.protocol.topic import DataFile, Settings
from txstore.storage.scanner import Query
from txstore.storage.site import Site


class Engine(Protocol):
    """Moves records between DataFrames and data files. Only the client touches the logs."""

    def arrow_schema(self, schema: Any) -> pa.Schema:
        """Return the engine's own kind of schema as Arrow's."""

    def stage(
        self, frame: Any, site: Site, settings: Settings, partition: int | None, horizon_micros: int
    ) -> Sequence[DataFile]:
        """Run a DataFrame, and return the files that hold each of its rows once, in order."""

    def scan(self, session: Any, site: Site, plan: Plan, query: Query) -> Any:
        """Return a DataFrame of a plan's records."""

    def read_journals(self, session: Any, site: Site, folders: Sequence[str]) -> Any:
        """Return one DataFrame of the Delta tables in these folders."""
