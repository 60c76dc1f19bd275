"""The modelled engine and the simulator."""
