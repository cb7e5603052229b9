"""Servers and relays on loopback, for the tests and the benchmark."""
