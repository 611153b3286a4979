"""Everything that is attached to a Trainer for the length of one run."""
