"""The result cache, and which reads it or a replica may answer."""
