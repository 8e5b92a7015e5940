"""The state machines and the read planner. No I/O, clock or randomness."""
