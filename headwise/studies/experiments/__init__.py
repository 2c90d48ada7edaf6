"""The built-in studies and the single-prompt jobs."""
