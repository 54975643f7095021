"""The files of an index: columns, manifest, metadata, migrations and exclusions."""
