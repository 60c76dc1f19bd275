"""How well batches fill a fleet, what they cost live traffic, and what they cost the daemon."""
