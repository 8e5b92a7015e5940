"""Seeded random scripts: what several producers do, one step at a time."""

import random
from dataclasses import dataclass, field
from itertools import count

IDS = ("a", "b", "c")
TOPICS = ("debits", "credits")
PARTITIONS = [(topic, partition) for topic in TOPICS for partition in range(2)]
STEPS = 30
_WEIGHTS = {"flush": 6, "commit": 4, "abort": 2, "offsets": 2, "start": 2, "plain": 2, "read": 1}


@dataclass(frozen=True)
class Step:
    """`producer` is an id and how many held it before. A step begins a transaction if need be.

    Records, each a (topic, partition, value), are sent first, and `send` does nothing more.
    `offsets` moves the group's position in one partition, within the transaction.
    `read` compares records, and the group's offsets unless `offsets_pending`.
    """

    action: str
    producer: tuple[str, int] | None = None
    records: tuple = ()
    position: tuple | None = None
    offsets_pending: bool = False

    def __str__(self):
        who = "{}{}".format(*self.producer) if self.producer else "-"
        return f"{who} {self.action} {self.records or self.position or ''}"


@dataclass
class _Cast:
    """As much of the state as it takes to write only steps that have one right outcome."""

    generations: dict = field(default_factory=lambda: dict.fromkeys(IDS, -1))
    pending: dict = field(default_factory=dict)
    """The id that is moving each input."""

    def start(self, name):
        self.generations[name] += 1
        self.end(name)
        return Step("start", (name, self.generations[name]))

    def end(self, name):
        self.pending = {source: held for source, held in self.pending.items() if held != name}


def script(seed):
    """Return a script. It ends by fencing every id, which waits for all markers, and reading."""
    generator, values, cast = random.Random(seed), count(), _Cast()

    def records(least):
        chosen = generator.choices(PARTITIONS, k=generator.randint(least, 4))
        return tuple((*partition, next(values)) for partition in chosen)

    steps = [cast.start(name) for name in IDS]
    for action in generator.choices(list(_WEIGHTS), list(_WEIGHTS.values()), k=STEPS):
        name = generator.choice(IDS)
        is_zombie = cast.generations[name] > 0 and generator.random() < 0.35
        producer = (name, cast.generations[name] - is_zombie)
        if action == "start":
            steps.append(cast.start(name))
        elif action == "read":
            steps.append(Step("read", offsets_pending=bool(cast.pending)))
        elif action == "plain":
            steps.append(Step("plain", records=records(1)))
        elif action == "flush":
            steps.append(Step("flush", producer, records(1)))
        elif action == "offsets":
            # Kafka lets two transactions move one input at once, and txstore does not.
            if free := [at for at in PARTITIONS if cast.pending.get(at, name) == name]:
                source = generator.choice(free)
                cast.pending |= {} if is_zombie else {source: name}
                steps.append(Step("offsets", producer, position=(source, next(values))))
        else:
            is_bare = action == "abort" or generator.random() < 0.5
            steps.append(Step(action, producer, () if is_bare else records(1)))
            if not is_zombie:
                cast.end(name)
    last_read = Step("read", offsets_pending=bool(cast.pending))
    return [*steps, last_read, *(cast.start(name) for name in IDS), Step("read")]
