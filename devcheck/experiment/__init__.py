"""Inside the two runs of `devcheck compare`: the job records what it does, and the baseline replays and measures it."""
