# Linear discriminant analysis of the last stage's output, in closed form.
name: identity
fit: null
gallery:
  name: gaussian
  elsewhere: true  # Calibrate the rejection threshold for channel shift
  margin: 1  # Multiplies that threshold
