"""One pass of the user's model: what it reads and writes, and what it shares with others."""
