"""Finds the owners of each GPU: the jobs, pods and users that use it or have been allocated it."""
