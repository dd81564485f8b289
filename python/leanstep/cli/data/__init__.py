"""Training data for the commands: files, the built-in text, and the held-out split. Nothing here needs transformers."""
