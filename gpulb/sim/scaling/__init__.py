"""What a day of traffic costs with autoscaling and spot nodes, beside a fixed fleet."""
