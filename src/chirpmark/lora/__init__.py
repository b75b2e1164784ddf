"""The LoRa physical layer, and the LoRaWAN and Meshtastic headers. See docs/decoding.md."""
