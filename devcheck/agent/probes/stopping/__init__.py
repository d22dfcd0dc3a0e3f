"""What devcheck must know, and have done, before it stops a rank."""

STAGE = "torch"
