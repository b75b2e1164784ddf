# One noisy copy of each training burst, so that the model holds at lower SNRs.
defaults: [none, _self_]

copies: 1
snr_db: [20, 55]
multipath: 0.5
