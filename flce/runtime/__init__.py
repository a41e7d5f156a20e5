"""Memory, programs and direct launches. It runs what a backend lists, and decides nothing."""
