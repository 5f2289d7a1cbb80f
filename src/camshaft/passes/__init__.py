"""From primitives to layers: rewrites, then layout, then precision."""
