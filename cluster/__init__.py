"""Workers, the router that places requests on them, and the processes that host them."""
