# The corrected burst minus its strongest empirical wavelet modes.
name: ewt
nm: 4  # The number of modes, or auto
bands: 8  # The spectrum is divided into this many, more than nm
