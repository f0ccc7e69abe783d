"""What comes before a statement. Each step is a generator, and none sees the session."""
