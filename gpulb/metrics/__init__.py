"""What operators see of the traffic and the fleet."""
