"""From recordings to packets and bursts, with CFO clustering and diagnostics."""
