"""Tables to tensors, and the cache of them."""
