"""Policy rules. Each computes decisions, reasons and its own SQL."""
