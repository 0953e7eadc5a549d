"""Rewrites a JSON schema of any draft into the plain subset that llguidance enforces exactly.

`reader` turns each subschema into a union of branches, each of one JSON type. `algebra` intersects and subtracts
those, which is all that allOf, oneOf, not, if and the like need. `writer` turns the result back into a schema.
"""
