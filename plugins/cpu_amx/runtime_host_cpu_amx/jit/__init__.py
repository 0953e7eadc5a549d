"""The means to write a kernel in Python, and to turn it into machine code."""
