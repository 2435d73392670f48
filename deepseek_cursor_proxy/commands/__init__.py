"""What the command line can do. Each command takes the settings and returns an exit status."""
