"""Plain data that needs no model: heads, prompts, runs and folders."""
