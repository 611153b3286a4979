"""The rules, one module per family: observations in, findings out."""
