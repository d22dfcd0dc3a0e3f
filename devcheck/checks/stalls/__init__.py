"""Long waits that nothing proves endless."""
