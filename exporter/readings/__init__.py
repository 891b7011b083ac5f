"""What the sources read, as frozen records.

A field's name carries its unit. Unknown is None, or a missing key. A field whose name ends in `_total` is a counter,
and `sampling.continuity` keeps it from falling on a glitch.
"""
