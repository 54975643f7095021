"""Geographic coordinates: parsing, geotags, projections and GPX tracks."""
