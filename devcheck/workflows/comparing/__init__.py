"""`devcheck compare`: the job and its baseline, each run where it can change nothing."""
