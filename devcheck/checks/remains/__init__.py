"""The cause of a death, from what the job has left. `devcheck triage` calls these."""
