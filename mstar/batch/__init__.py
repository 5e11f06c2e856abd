"""Making a data set: a request for each row of a file, exactly once however often the run is stopped."""
