"""The real daemon in front of a modelled fleet."""
