"""The worker role: pulls jobs over HTTP and runs them."""
