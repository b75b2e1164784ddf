"""The preprocessing stages: align, preproc, spec and selector."""
