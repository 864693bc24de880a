"""The commands. Each wraps a library function, which it imports only when it is called."""
