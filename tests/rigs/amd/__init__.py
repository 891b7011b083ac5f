"""A /sys tree for an AMD node, which the real libamd_smi accepts."""
