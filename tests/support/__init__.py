"""Servers and sessions on loopback, for the tests, the torture tool and the benchmarks."""
