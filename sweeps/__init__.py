"""The built-in sweeps, one file per experiment. They install as `texbias_sweeps`, for `texbias run NAME`."""
