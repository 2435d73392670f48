"""Tunnels. Cursor's servers make the call and refuse private addresses, so the proxy needs a public URL."""
