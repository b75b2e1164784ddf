# Histograms of oriented gradients of the whole image, in place of its pixels.
name: hog_features
