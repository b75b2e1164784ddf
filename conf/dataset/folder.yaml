# A directory for each device, named after it, holding a file for each burst or whole recordings.
# For recordings, radio.sample_rate_hz is the rate they were recorded at.
defaults: [base, _self_]

name: folder
label_by: null  # address: path is a recording of a network, or a directory of them
format: null  # cu8, cs8, cs16 or cf32, if the files do not specify it
center_hz: null  # What the receiver was tuned to, where channels_hz needs it
channels_hz: null  # Search only these channels, and measure offsets from the nearest
keep: []  # Use preambles flagged inverted or overlapped too
offsets: []  # Where a label's offsets fall in clusters: [[label, low Hz, high Hz], ...], or all
