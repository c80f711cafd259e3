"""Tables: columns of numbers, arrays and strings, with a row for each sample."""
