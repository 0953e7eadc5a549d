"""A model's replicas on Ray Serve, behind one Worker. It needs the extra "ray"."""
