"""Pure functions from the model to findings. Each family has a folder, with the explanations of its codes."""
