"""Looks inside user objects and records what it sees. Nothing here judges, and nothing imports Lightning."""
