"""What a balancer itself costs, in CPU time, memory and delay."""
