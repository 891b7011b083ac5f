"""Calls to libcuda and libcufft. They run only in short-lived workers of their own."""
