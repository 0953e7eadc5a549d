"""Proof that a backend is right: the reference Device, the checks of kernels, their records and the conformance kit."""
