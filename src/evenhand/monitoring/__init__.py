"""Sequential monitoring of decisions: stored sums by period, and an e-process on each limit."""
