"""Everything that knows Lightning. Start at callback.py."""
