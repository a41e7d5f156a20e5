"""The losses over rows that are already in memory, and the steps that heads share with them."""
