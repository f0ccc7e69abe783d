"""What automatic queues go by: predicted run times, and the load on the server."""
