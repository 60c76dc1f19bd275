"""YAML to Config."""
