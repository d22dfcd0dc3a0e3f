"""A session that starts, polls and ends the processes of a job, and its run folder."""
