"""The built-in prompts, and readers of the user's files."""
