"""What every other package may use: errors, checks, memory, text and files."""
