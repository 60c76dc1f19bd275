"""Counts the requests that a balancer loses while its backends, and it, are disturbed."""
