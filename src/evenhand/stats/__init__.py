"""Metrics, group membership, intervals and limits, shared by audits, fits, comparisons and monitors."""
