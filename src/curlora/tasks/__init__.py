"""Task formats. Each encodes rows, computes their loss and predicts their answers."""
