"""The command's exit codes, beyond those that it shares with the Spark jobs."""

USAGE = 2
STUCK = 5
DAMAGED = 6
BROKEN_PIPE = 141
