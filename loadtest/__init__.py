"""Speed, memory and capacity measurements. Run one as `python -m loadtest.NAME`."""
