"""Compilation, its cache, and control flow for code that may run in a batch."""
