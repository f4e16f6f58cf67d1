"""Tests, profiles and the bootstrap."""
