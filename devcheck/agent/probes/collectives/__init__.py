"""Every collective, send and receive, from its issue to the place where it is waited for."""

STAGE = "world"
