"""Multiclass policies: one offset for each group and class."""
