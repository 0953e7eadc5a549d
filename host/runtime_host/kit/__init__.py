"""The conformance kit, and the scaffold of a new backend. pytest imports this package, so it imports nothing itself."""
