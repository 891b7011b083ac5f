"""Each job's totals: the GPU time and energy that it used, and the faults that hit it."""
