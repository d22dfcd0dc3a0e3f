"""Whether a job computes what one process would. `devcheck compare` calls these on the records of its two runs."""
