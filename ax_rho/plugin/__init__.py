"""The Ax side: nodes, adapter, runner and the records kept on trials."""
