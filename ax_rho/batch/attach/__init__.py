"""Tables that users attach: outcomes for our batches, and logs of other experiments."""
