"""Types, errors, validation and utilities that every package uses."""
