"""Carries out decisions against the store. Knows nothing of HTTP."""
