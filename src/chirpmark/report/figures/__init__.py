"""Figures, plotted from the contents of run directories."""
