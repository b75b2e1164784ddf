"""Data generators and process launchers that several test modules share."""
