"""`towline doctor`: finds what would go wrong on this machine, and changes nothing."""
