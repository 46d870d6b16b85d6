"""What a graph is: index expressions, a few kinds of node, and the ops composed from them."""
