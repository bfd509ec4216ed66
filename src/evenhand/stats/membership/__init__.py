"""How a tally's cells belong to groups: as observed, by randomized reports or by probabilities."""
