"""The public functions that belong to no one kind of data, and the two routes that every kind takes."""
