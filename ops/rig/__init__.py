"""Servers and relays on loopback, for the tests, the benchmark and ops/chaos."""

import sys
from pathlib import Path

TOWLINE = Path(sys.executable).with_name("towline")
