"""A server of several processes: the keeper, and the controller and front ends that it keeps running."""
