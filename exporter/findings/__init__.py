"""What is wrong with a GPU, over time. It does no I/O: readings and events go in, and a new State comes out."""
