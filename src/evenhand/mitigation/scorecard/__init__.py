"""A rule that uses no sensitive attribute: points for ordinary features are added to the score."""
