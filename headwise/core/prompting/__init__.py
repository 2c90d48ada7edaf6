"""From messages to ids and spans."""
