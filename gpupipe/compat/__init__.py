"""Replacements for libraries that have ended."""
