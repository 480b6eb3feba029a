"""Takes a request's images from their URLs to the tiles that a worker encodes."""
