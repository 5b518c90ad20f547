"""K-FAC: natural gradients from a Fisher matrix in Kronecker-factored blocks (Martens and Grosse, 2015)."""
