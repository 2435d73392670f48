"""The client's side: sockets, HTTP framing, routes, access, and the rendering of errors."""
