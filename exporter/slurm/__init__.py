"""The Slurm hook, which drains a node with a faulty GPU and resumes it once it is repaired and tested.

In this package, "the check" is the RETURN_CHECK: the GPU test that runs before a node resumes.
"""
