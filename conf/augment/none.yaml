copies: 0  # More of each training burst, each through its own channel
snr_db: null  # The copies' range of SNR, such as [20, 80]
multipath: false  # true, or the fraction of the copies that also pass through an indoor channel
snr_band: signal  # or sampled: the band in which the noise counts
masks:  # The widest band to blank in each training image, in pixels
  time: 0
  frequency: 0
