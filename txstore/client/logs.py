"""The logs of one store, each opened once."""

from typing import Any

from txstore.protocol.journal import JOURNAL, Journal, JournalAction
from txstore.protocol.machine import A, H, Machine
from txstore.protocol.names import check_name, segment, topic_folder
from txstore.protocol.offsets import CONSUMER_GROUP, ConsumerGroup, GroupAction
from txstore.protocol.topic import TOPIC, Topic, TopicAction
from txstore.storage.delta import DeltaLayout
from txstore.storage.entries import Layout
from txstore.storage.floors import Floors
from txstore.storage.log import Log
from txstore.storage.site import Site

TopicLog = Log[Topic, TopicAction]
JournalLog = Log[Journal, JournalAction]
GroupLog = Log[ConsumerGroup, GroupAction]


class Logs:
    """Finds logs by name or by listing. A log that was never written is simply empty."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.floors = Floors(site)
        self._open: dict[str, Log[Any, Any]] = {}

    def topic(self, name: str) -> TopicLog:
        """Return a topic's log."""
        return self._log(Layout(topic_folder(name)), TOPIC)

    def journal(self, group: str) -> JournalLog:
        """Return a transaction group's state log."""
        folder = segment(check_name("transaction group", group))
        return self._log(DeltaLayout(f"transactions/{folder}"), JOURNAL)

    def consumer_group(self, name: str) -> GroupLog:
        """Return a consumer group's log."""
        folder = segment(check_name("consumer group", name))
        return self._log(Layout(f"groups/{folder}"), CONSUMER_GROUP)

    def topics(self) -> list[TopicLog]:
        """Return the log of every topic, deleted ones too."""
        return [self._log(Layout(folder), TOPIC) for folder in self._folders("topics")]

    def journals(self) -> list[JournalLog]:
        """Return every state log."""
        return [self._log(DeltaLayout(folder), JOURNAL) for folder in self._folders("transactions")]

    def consumer_groups(self) -> list[GroupLog]:
        """Return every consumer group's log."""
        return [self._log(Layout(folder), CONSUMER_GROUP) for folder in self._folders("groups")]

    def _folders(self, parent: str) -> list[str]:
        return [f"{parent}/{name}" for name in self.site.folders(parent)]

    def _log(self, layout: Layout, machine: Machine[H, A]) -> Log[H, A]:
        return self._open.get(layout.folder) or self._open.setdefault(
            layout.folder, Log(self.site, self.floors, layout, machine)
        )
