"""Users' files as a topic's records. A value that could be read in two ways is refused."""
