"""The console output of the commands."""
