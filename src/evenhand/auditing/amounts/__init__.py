"""Audits of amounts, such as pay and prices."""
