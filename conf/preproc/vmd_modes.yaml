# The VMD modes themselves, for spec=statistics or spec=hilbert.
defaults: [vmd, _self_]

name: vmd_modes
