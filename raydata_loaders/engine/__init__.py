"""Running the work: on Ray, or inline. Only this package touches Ray."""
