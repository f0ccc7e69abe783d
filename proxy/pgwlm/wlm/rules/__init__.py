"""Watching queries, and acting when a rule holds or a time limit passes."""
