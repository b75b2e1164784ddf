"""Verification of claimed addresses, its state file and MQTT output."""
