"""Where objects lie, and the clients that read them."""
