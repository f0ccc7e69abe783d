"""Who waits, who starts next, and what a running query holds."""
