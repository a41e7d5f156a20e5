"""dgrad and wgrad in FP8.

The few large terms in each row of the logit gradient stay out of FP8, and are added from a sparse
list. The rest of the row, its tail, goes through the FP8 tensor cores.
"""
