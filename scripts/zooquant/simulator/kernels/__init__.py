"""The compiled inner loops. They operate on arrays, independently of graphs and targets."""
