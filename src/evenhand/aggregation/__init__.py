"""Sums of a dataset's rows by cell, prediction bin and outcome class."""
