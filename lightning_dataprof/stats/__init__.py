"""Normalization statistics: one engine behind `compute_stats`, `AutoNormalize` and `ChannelStats`."""
