"""What replicas keep of one process's capacity, and what their sharing costs."""

REPLICAS = 4
SETUPS = ("one process", "four replicas", "four that share nothing")
