"""The commands, listed in app/cli.py. --help loads them all, so they import what is slow late."""
