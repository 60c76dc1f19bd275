"""The daemon's wiring, reload and shutdown."""
