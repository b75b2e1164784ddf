# The corrected burst minus its strongest intrinsic mode functions.
name: emd
nm: 4  # The number of modes, or auto
sifts: 10  # Sifting iterations per mode
