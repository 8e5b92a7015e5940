"""Records what clients of a store saw, and judges it against the promises."""
