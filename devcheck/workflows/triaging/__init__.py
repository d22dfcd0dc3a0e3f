"""`devcheck triage`: from what a dead job has left to its outcome."""
