"""The faces that a Lens shows to TransformerLens and nnsight."""
