name: stft
ws: 256  # The window length, in samples
scale: absolute  # or linear or db, which are relative to each image's peak
range_db: 80  # The dynamic range, with scale db
