"""Towline: a job service with a web role and a worker role."""
