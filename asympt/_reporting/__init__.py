"""Tables and warnings."""
