"""The examples, the manual, the scripts and the install."""
