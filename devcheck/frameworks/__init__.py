"""What is known of each framework, in a module of its own. Standard library only: ranks and checks both read it."""
