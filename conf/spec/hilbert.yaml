# The Hilbert spectrum, as an image.
name: hilbert
rows: 64
columns: 128
