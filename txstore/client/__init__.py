"""Producers, transactions, consumers and snapshots."""
