"""Merge, key compaction, retention, erasure, vacuum and verification."""
