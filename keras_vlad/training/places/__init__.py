"""Training place models: mining, stages and dimension reduction."""
