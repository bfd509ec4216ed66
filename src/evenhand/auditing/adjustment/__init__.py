"""Regression adjustment of amounts and decisions for legitimate factors."""
