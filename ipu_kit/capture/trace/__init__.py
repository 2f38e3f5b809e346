"""The tracer: records the torch calls of one forward pass as graph nodes.

The `interceptor` sees each call, and `writes` turns those that change a tensor into ones that do not. The
`recorder` applies a rewrite, or else runs the call and gives its ATen operators to the table in `aten`. The
nodes go on the `tape`, and `bindings` knows which of its values each tensor holds.
"""
