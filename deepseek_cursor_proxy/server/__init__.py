"""HTTP: the server, routes, access and the status page. What a chat means is for `pipeline` to know."""
