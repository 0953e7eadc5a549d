"""The kernels. Each is written once, with the instruction set and the weight format as parameters."""
