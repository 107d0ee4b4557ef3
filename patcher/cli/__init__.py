"""Argument parsing and printing, a module per command."""
