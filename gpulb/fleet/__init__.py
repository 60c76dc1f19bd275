"""What tells the Scheduler about backends."""
