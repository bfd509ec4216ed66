"""The saved rule and its certificate."""
