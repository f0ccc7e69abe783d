"""The policy at run time: queues, their rules, and the routes to them."""
