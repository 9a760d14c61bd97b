"""Where ax-rho meets Ax: the node, runner and adapter, and every use of a private Ax name."""
