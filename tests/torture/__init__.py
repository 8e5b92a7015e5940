"""Real processes on real storage, killed and paused at random."""
