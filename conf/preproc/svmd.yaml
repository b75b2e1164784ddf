# The corrected burst minus the modes of successive VMD.
name: svmd
nm: 4  # The maximum number of modes, or auto
alpha: 2000  # The final bandwidth penalty
