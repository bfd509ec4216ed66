"""Comparative file review: surprising denials, each beside similar approved applicants."""
