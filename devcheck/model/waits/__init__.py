"""Who waits for whom, and which of those waits can never end."""
