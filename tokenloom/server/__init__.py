"""HTTP only: schemas, routes, streams, access and metrics."""
