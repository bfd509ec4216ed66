"""Classification of randomized records, by a rule on the true values or by a model trained on labels."""
