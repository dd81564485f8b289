"""Data and tools that the tests share. Importing them needs torch and pytest only."""
