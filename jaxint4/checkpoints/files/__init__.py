"""Finding, reading and writing a checkpoint's files."""
