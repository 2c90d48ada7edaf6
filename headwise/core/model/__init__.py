"""Where a model keeps its parts, and how it sees a picture."""
