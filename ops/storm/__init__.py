"""What ops/chaos runs: steady load, faults from a seed, and checks from outside."""
