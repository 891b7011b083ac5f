"""Simulations of what lies beneath the real libraries, and the means to run the real command on them."""
