"""A server for local models."""
