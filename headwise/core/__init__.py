"""The hooked model, its attention function, model families and prompts."""
