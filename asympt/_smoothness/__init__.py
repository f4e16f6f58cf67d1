"""Proves a function smooth, or writes its changes of branch in one form that can be rounded and measured."""
