"""Statutory pay gap figures, and raises that reduce an adjusted gap."""
