"""The largest inputs accepted. Each is checked before anything of that size is allocated."""

MAX_BURST_SAMPLES = 1 << 22
MAX_SYMBOLS = 64
MAX_DEVICES = 10_000
MAX_BURSTS = 10_000_000
MAX_MODES = 64
MAX_METADATA_BYTES = 16 << 20
MAX_SAMPLE_RATE_HZ = 250e6
