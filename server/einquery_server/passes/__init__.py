"""From a logical graph to steps: an ordered list of rewrites, each from graph to graph, and then `emit`."""
