"""Time and memory: measuring them, forecasting them, and saying what to change."""
