"""Races with known right answers. Every public function of these modules is one story."""

from tests.simulation.stories import (
    columns,
    consumers,
    corrections,
    drafts,
    logs,
    maintenance,
    restores,
    rivals,
    sequences,
    sharing,
    short_commits,
    snapshots,
    threads,
    topics,
    transactions,
    undoing,
    workers,
)

STORIES = {
    name: script
    for module in (
        logs,
        transactions,
        short_commits,
        threads,
        rivals,
        consumers,
        workers,
        snapshots,
        maintenance,
        topics,
        restores,
        corrections,
        undoing,
        drafts,
        sequences,
        columns,
        sharing,
    )
    for name, script in vars(module).items()
    if getattr(script, "__module__", None) == module.__name__ and not name.startswith("_")
}
