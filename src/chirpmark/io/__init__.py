"""File formats: recordings, stored bursts and the burst file."""
