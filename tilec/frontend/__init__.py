"""Python source to tile IR: the language's built-ins, the evaluator and kernel signatures."""
